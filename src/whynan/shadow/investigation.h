#pragma once

#include <set>

#include "whynan/shadow/lines.h"
#include "whynan/shadow/replay.h"
#include "whynan/shadow/target.h"

namespace whynan::shadow {

// Finds by experiment which line has spoilt a value.
//
// The value's whole history is first run twice side by side, in the program's types and in wide ones. That
// gives the true value, and the error after each op, from which residuals and chaos can be told. Then it is
// run with all lines widened but some, until the fewest are left that still cure it. One line is a finding.
// So are a few, if one op has amplified their error. More are the ordinary noise of a model.
class Investigation {
 public:
  // No replay takes more than `room` bytes.
  Investigation(Target target, Slice history, Lines& lines, int64_t room);

  // Runs the first two replays, and is false if they failed. It comes before the others.
  bool measure();
  // With no sequence and no step.
  std::optional<Rounding> blame();
  // The error after each module.
  [[nodiscard]] RoundingProfile profile() const;
  [[nodiscard]] int64_t work() const { return work_; }

 private:
  using Step = Slice::Step;
  using Line = Lines::Line;

  // What the first two replays showed of one value.
  struct Measure {
    const Step* step = nullptr;  // null for a leaf
    double error = 0;
    double size = 0;
    double largest = 0;
    DType dtype = DType::kUnknown;
    double overflow = 0;  // its largest true value, if its type cannot hold that and it is no mask

    [[nodiscard]] bool underflows() const { return size < info(dtype).smallest_normal; }
  };

  // The values through which most of the error came, from its start to the target.
  struct Path {
    std::vector<const Measure*> values;
    size_t amplifier = 0;  // the one at which the error rose most above all that came before
    double gain = 0;
    double roundings = 0;  // the most that each could add, summed

    // The amplifier's input; null if nothing was amplified, or the amplifier comes first.
    [[nodiscard]] const Measure* given() const;
    [[nodiscard]] bool cancels() const;
    // Whether the amplifier gives one number, which may have come near 0 as any mean or difference can.
    [[nodiscard]] bool is_by_chance() const;
  };

  static Measure measure_of(const Value& value, const HostValues& own, const HostValues& wide);
  [[nodiscard]] Precision as_program(const Node& node) const;
  bool compare_replays();
  [[nodiscard]] Path main_path() const;
  [[nodiscard]] bool is_excused(const Path& path) const;
  // So small that a reader takes it for 0, as a residual.
  [[nodiscard]] bool looks_like_zero() const;
  // With those steps wide. Empty if the replay failed.
  std::optional<double> error_with(const std::function<bool(const Step&)>& is_wide);
  [[nodiscard]] bool is_cured(std::optional<double> error) const;
  bool narrow(std::span<const Line> lines);
  [[nodiscard]] bool feeds_weights(Line line) const;
  [[nodiscard]] Rounding describe(const Path& path, Line line) const;
  [[nodiscard]] Line line_of(const Step& step) const { return lines_.line_of(step.node->site); }

  Target target_;
  Lines& lines_;
  int64_t room_;
  Slice slice_;
  Precision::Type reference_type_;
  bool rounds_products_once_ = true;
  int64_t work_ = 0;
  std::vector<Measure> measures_;  // by slot
  HostValues reference_;
  Difference difference_;  // of the target
  double error_ = 0;
  double error_after_ = 0;
  std::set<Line> wide_;
  std::vector<Line> needed_;
};

}  // namespace whynan::shadow
