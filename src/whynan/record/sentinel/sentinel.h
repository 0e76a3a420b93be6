#pragma once

#include <mutex>
#include <optional>

#include "whynan/record/recorder.h"
#include "whynan/record/sentinel/sentinel_api.h"

namespace whynan {

// The rules of the level `sentinel`: what makes a sink bad, and when every op has to be watched. Thread-safe.
class Sentinel {
 public:
  static Sentinel& instance();
  static const WhynanSentinelApi* api();

  void start(bool on, bool only_devices);
  // If so, a tensor that no op was seen to make need not have come from outside.
  static bool has_skipped_checks() { return has_skipped_checks_; }

  bool are_sound(WhynanLook look, std::span<const Operand> tensors);
  bool may_skip_checks(int64_t watched_ops);
  bool may_hide_update();
  void alarmed();
  void skipped_checks(int64_t ops);

  int (*pool_threads)() = nullptr;
  ParallelFor parallel_for = nullptr;

 private:
  // The largest magnitude among the gradients, or the weights.
  struct Gauge {
    double sampled = 0;  // when a step was last watched for its sake
    bool is_near_limit = false;
    bool is_narrow = false;
  };
  struct State {
    bool samples = true;
    bool only_devices = false;
    int64_t watch_until = 0;  // a step
    int64_t last_alarm = -1;  // another
    int64_t patience = 1;     // in steps
    int64_t sinks = 0;
    Gauge gradients;
    Gauge weights;
  };

  // What the tensors of one look have shown.
  struct Finding {
    void add(WhynanLook look, const Operand& tensor, const Health& health);

    bool is_bad = false;
    std::optional<Gauge> gauge;
  };
  struct GpuChecks;

  // False if it is bad.
  bool conclude(WhynanLook look, const Finding& finding);
  [[nodiscard]] bool is_sampled(int64_t step) const;
  void note(Gauge& gauge, const Gauge& found);

  std::mutex mutex_;
  State state_;
  static inline std::atomic<bool> has_skipped_checks_ = false;
};

}  // namespace whynan
