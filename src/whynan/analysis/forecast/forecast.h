#pragma once

#include <array>
#include <functional>

#include "whynan/trace/records.h"

namespace whynan {

// The largest magnitude among the floating-point outputs of one op.
struct Peak {
  uint32_t site = 0;
  int64_t step = 0;
  double largest = 0;
  DType dtype = DType::kUnknown;
  int64_t elements = 0;
};

using SiteLookup = std::function<Site(uint32_t)>;

// One site's magnitudes, kept as the last few times that they doubled. Steps may come at any gaps.
class Climb {
 public:
  struct Point {
    int64_t step = 0;
    double value = 0;
  };

  // Whether it has doubled again.
  bool add(Point point) {
    ++samples_;
    const bool is_level = point.value >= low_ && point.value < high_ && point.step <= deadline_;
    const bool doubled = !is_level && move_to(point);
    last_ = point;
    return doubled;
  }

  [[nodiscard]] int doublings() const { return count_ - 1; }
  [[nodiscard]] const Point& start() const { return start_; }
  [[nodiscard]] const Point& last() const { return last_; }
  // The rest need two doublings.
  [[nodiscard]] double rate() const;      // in doublings a step, of late
  [[nodiscard]] double speed_up() const;  // that rate over the one before
  // Whether it keeps its rate, as sums, counters and most of learning do not.
  [[nodiscard]] bool is_exponential() const;
  // The doublings above all that is usual here; 0 where a jump or two made them.
  [[nodiscard]] double excess() const;
  [[nodiscard]] double steps_to(double limit) const;
  [[nodiscard]] int64_t last_interval() const { return rung(0).step - rung(1).step; }

 private:
  static constexpr int kRungs = 9;

  bool move_to(Point point);
  void restart(Point point);
  [[nodiscard]] const Point& rung(int back) const { return rungs_[static_cast<size_t>(back)]; }

  double low_ = 0;
  double high_ = 0;
  int64_t deadline_ = INT64_MAX;
  int64_t samples_ = 0;
  Point last_;

  Point start_;
  Point before_rung_;
  int64_t interval_ = 0;  // that the latest doubling took
  double usual_ = 0;      // the height of earlier rises, which fades
  int64_t usual_samples_ = 0;
  int count_ = 0;
  std::array<Point, kRungs> rungs_;  // the latest first
};

// Foresees a steady growth that will leave its type's range, in memory that does not grow with the steps.
class GrowthForecast {
 public:
  explicit GrowthForecast(SiteLookup site_of) : site_of_(std::move(site_of)) {}

  void add(const Peak& peak) {
    if (peak.site >= series_.size() || series_[peak.site].peak.step != peak.step) return open(peak);
    if (Peak& known = series_[peak.site].peak; peak.largest > known.largest) known = peak;
  }
  // A loss scaler makes the loss and the gradients grow on purpose.
  void expect_scaled_gradients() { has_scaler_ = true; }
  std::optional<Alert> end_step();
  // Where steps are sampled: a value may overflow before the samples show a trend, so all are wanted until
  // then.
  [[nodiscard]] int64_t wants_steps_until() const { return wants_steps_until_; }

 private:
  struct Series {
    Peak peak{.step = -1};
    bool is_open = false;
    Climb climb;
    double highest = 1;
  };
  struct Climber;

  void open(const Peak& peak);
  void close(Series& series);
  void look_ahead(Series& series);
  [[nodiscard]] bool is_scaled(const Series& series, Phase phase) const;
  [[nodiscard]] bool is_alarming(const Series& series) const;
  [[nodiscard]] std::vector<Climber> climbing_with(const Series& leader) const;
  [[nodiscard]] std::optional<Alert> judge(const Series& leader) const;

  SiteLookup site_of_;
  std::vector<Series> series_;  // by site, which is the order in which they first ran
  std::vector<uint32_t> open_;
  std::optional<std::pair<uint32_t, double>> leader_;  // the alarming site with the fewest steps left
  bool has_scaler_ = false;
  int64_t wants_steps_until_ = 0;
};

}  // namespace whynan
