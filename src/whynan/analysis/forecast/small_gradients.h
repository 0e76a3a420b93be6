#pragma once

#include "whynan/analysis/forecast/forecast.h"

// The two ways in which mixed precision loses its gradients while every weight stays finite.
namespace whynan {

// Finds gradients of 16 or 8 bits whose largest value is barely above 0, step after step. Zeros are not
// counted: a sparse gradient has many, beside values of an ordinary size.
class FlushWatch {
 public:
  explicit FlushWatch(SiteLookup site_of) : site_of_(std::move(site_of)) {}

  // `input` is the largest magnitude that the op read, or 0 if that is unknown.
  void add(const Peak& peak, double input) {
    if (peak.site >= uses_.size() || uses_[peak.site] == Use::kUnknown) learn(peak);
    const Use use = uses_[peak.site];
    if (use == Use::kForward) {
      recent_scalar_ = peak.elements == 1 ? std::max(recent_scalar_, peak.largest) : 0;
    } else if (use != Use::kNone) {
      add_backward(peak, use, input);
    }
  }
  std::optional<Alert> end_step();

 private:
  enum class Use : uint8_t { kUnknown, kNone, kForward, kBackward, kNarrowProduct, kNarrowCast };
  struct Gradient {
    Peak peak{.step = -1};
    int64_t closed_step = -1;
    int64_t flushed_steps = 0;  // in a row
    Climb::Point first;
  };

  void learn(const Peak& peak);
  void add_backward(Peak peak, Use use, double input);

  SiteLookup site_of_;
  std::vector<Use> uses_;
  std::vector<Gradient> gradients_;  // by site
  std::vector<uint32_t> open_;
  double recent_scalar_ = 0;  // the largest of those that the forward pass has just ended with
  double first_loss_ = 0;
  double loss_ = 0;
};

// Finds a loss scale that has fallen far, and is nearly used up.
class ScaleWatch {
 public:
  std::optional<Alert> add(const LossScale& scale);

 private:
  bool is_searching_ = true;  // the first skips of a run only find the scale
  std::optional<int64_t> last_step_;
  LossScale highest_;
};

}  // namespace whynan
