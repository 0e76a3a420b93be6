#include "whynan/shadow/investigation.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "whynan/base/thresholds.h"

namespace whynan::shadow {
namespace {

using namespace op_flag;

// The most that rounding to the type changes a value by.
double roundoff(DType dtype) { return info(dtype).epsilon / 2; }

// An error in a value that is truly 0 would be infinite.
constexpr double kMaxError = 10;
// An op that makes an error this many times what it was given, or what rounding its result would, has a
// part of its own in it.
constexpr double kNotableGain = 4;
// An input whose error is this many times below the rounding of an op's result is as good as exact.
constexpr double kFarFiner = 64;
// In elements of its operands.
constexpr int64_t kLargeProduct = 1 << 17;

}  // namespace

Investigation::Investigation(Target target, Slice history, Lines& lines, int64_t room)
    : target_(std::move(target)),
      lines_(lines),
      room_(room),
      slice_(std::move(history)),
      reference_type_(Precision::kFloat64) {
  // float64 takes twice the memory of float32, and more than twice the time.
  constexpr int64_t kMaxBytesInFloat64 = int64_t{16} << 20;
  const auto is_large = [](const Step& step) { return step.node->read_elements * 8 > kMaxBytesInFloat64; };
  if (2 * slice_.peak_bytes() > std::min(room, kMaxBytesInFloat64) ||
      std::ranges::any_of(slice_.steps(), is_large))
    reference_type_ = Precision::kWider;
}

Investigation::Measure Investigation::measure_of(const Value& value, const HostValues& own,
                                                 const HostValues& wide) {
  const Difference found = compare(own, wide, Part::whole(value)).value_or(Difference{});
  const double error = found.error == 0 ? 0 : std::min(found.error / found.reference_size, kMaxError);
  Measure measure{nullptr, error, found.reference_size, found.largest_reference, value.dtype};
  if (found.count == value.elements) return measure;
  const Difference all = compare(wide, wide, Part::whole(value)).value_or(Difference{});
  if (all.count > found.count && all.reference_mean > 0) measure.overflow = all.largest_reference;
  return measure;
}

// A CPU with no instructions for 16-bit floats multiplies them tens of times slower than float32. Its kernels
// sum in float32 and round once, so a large product is replayed that way.
Precision Investigation::as_program(const Node& node) const {
  const DType own = node.outputs[0].dtype;
  const auto is_own = [&](const Value* input) { return input->dtype == own; };
  const bool is_slow = node.traits->is(kContracts) && is_coarse(own) && node.read_elements >= kLargeProduct &&
                       node.outputs.size() == 1 && std::ranges::all_of(node.inputs, is_own);
  return is_slow && rounds_products_once_ ? Precision{Precision::kWider, true, own} : Precision{};
}

bool Investigation::measure() {
  if (slice_.peak_bytes() > room_ || !compare_replays()) return false;
  const auto is_stood_in_for = [&](const Step& step) { return as_program(*step.node).rounds_results; };
  if (!target_.is_spoilt(difference_) || !is_cured(error_after_) ||
      std::ranges::none_of(slice_.steps(), is_stood_in_for))
    return true;
  // The error did not come back, so a product's own kernel may have made it.
  rounds_products_once_ = false;
  return compare_replays();
}

bool Investigation::compare_replays() {
  work_ += 2 * slice_.work();
  measures_.resize(slice_.slot_count());
  Replay own(slice_, room_);
  Replay wide(slice_, room_);
  for (const Step& step : slice_.steps()) {
    if (!own.run(step, as_program(*step.node)) || !wide.run(step, widened(*step.node, reference_type_)))
      return false;
    size_t slot = step.first_output;
    for (const Value& output : step.node->outputs) {
      measures_[slot] = measure_of(output, own.at(slot)->read(), wide.at(slot)->read());
      measures_[slot++].step = &step;
    }
    own.finish(step);
    wide.finish(step);
  }
  reference_ = wide.at(slice_.target_slot(0))->read();
  const HostValues replayed = own.at(slice_.target_slot(0))->read();
  if (target_.real.data == nullptr) target_.real = replayed;
  const std::optional<Difference> found = compare(target_.real, reference_, target_.part);
  const std::optional<Difference> repeated = compare(replayed, reference_, target_.part);
  if (!found || !repeated) return false;
  difference_ = *found;
  error_ = target_.error_in(difference_);
  error_after_ = target_.error_in(*repeated);
  return true;
}

Investigation::Path Investigation::main_path() const {
  Path path;
  for (const Measure* value = &measures_[slice_.target_slot(0)];
       value != nullptr && value->step != nullptr;) {
    path.values.push_back(value);
    const Step& step = *std::exchange(value, nullptr)->step;
    for (const size_t slot : slice_.inputs_of(step)) {
      if (measures_[slot].error > (value != nullptr ? value->error : 0)) value = &measures_[slot];
    }
  }
  std::ranges::reverse(path.values);
  double highest = 0;
  for (size_t index = 0; index < path.values.size(); ++index) {
    const Measure& value = *path.values[index];
    if (!is_followed(value.dtype) || value.step->node->traits->gives_integers) continue;
    path.roundings += roundoff(value.dtype);
    // A coarse factor that joins the path at each turn of a loop brings its own rounding each time.
    for (const size_t slot : slice_.inputs_of(*value.step)) {
      const Measure& input = measures_[slot];
      const bool joins = input.step != nullptr && (index == 0 || &input != path.values[index - 1]);
      if (joins && input.step->node->follows_coarse)
        path.roundings += std::min(input.error, roundoff(DType::kBFloat16));
    }
    if (const double gain = value.error / std::max(highest, roundoff(value.dtype)); gain > path.gain) {
      path.gain = gain;
      path.amplifier = index;
    }
    highest = std::max(highest, value.error);
  }
  return path;
}

bool Investigation::is_excused(const Path& path) const {
  if (!target_.is_spoilt(difference_) || path.values.empty()) return true;
  // A replay as the program ran it is right, so the error has another cause, such as a write by pointer.
  if (is_cured(error_after_)) return true;
  if (target_.sink == RoundingSink::kAccumulator && path.gain > kNotableGain) return true;
  if (path.values.size() >= threshold::kOpsForChaos &&
      std::min(error_, 1.0) > threshold::kChaos * path.roundings * std::max(path.gain, 1.0)) {
    return true;
  }
  const bool is_outcome = target_.sink == RoundingSink::kOutcome;
  if (is_outcome && (path.values.size() < 2 || path.values.end()[-2]->error < threshold::kNearTie))
    return true;
  // What the program got, or else what rounding the operands of a subtraction could have left.
  double noise = is_outcome ? 0 : difference_.size / difference_.reference_size;
  if (const Measure* given = path.given(); given != nullptr && path.cancels())
    noise = std::max(noise, roundoff(given->dtype) * given->size / path.values[path.amplifier]->size);
  const bool is_in_float64 = reference_type_ == Precision::kFloat64;
  if (noise > (is_in_float64 ? threshold::kAllRounding : threshold::kAllRoundingInFloat32)) return true;
  if (looks_like_zero() && difference_.size > difference_.reference_size) return true;
  return path.is_by_chance() && !path.values[path.amplifier]->step->node->traits->is(kElementwise);
}

bool Investigation::looks_like_zero() const {
  const bool is_read = target_.sink == RoundingSink::kResult || target_.sink == RoundingSink::kLoss;
  return is_read && std::max(difference_.size, difference_.reference_size) < threshold::kReplayNoise;
}

const Investigation::Measure* Investigation::Path::given() const {
  return gain > kNotableGain && amplifier > 0 ? values[amplifier - 1] : nullptr;
}

bool Investigation::Path::cancels() const {
  const Measure& result = *values[amplifier];
  return given() != nullptr && result.step->node->traits->is(kArithmetic) &&
         result.size * kNotableGain < given()->size;
}

bool Investigation::Path::is_by_chance() const {
  const Node& node = *values[amplifier]->step->node;
  const bool was_given_error =
      given() != nullptr && given()->error > roundoff(values[amplifier]->dtype) / kFarFiner;
  return was_given_error && node.traits->is(kArithmetic) && node.outputs[0].elements == 1 &&
         gain < threshold::kChanceGain;
}

// A wide value keeps its digits through moves, and into the next elementwise op, as by promotion.
std::optional<double> Investigation::error_with(const std::function<bool(const Step&)>& is_wide) {
  work_ += slice_.work();
  Replay replay(slice_, room_);
  std::vector<bool> is_unrounded(slice_.slot_count());
  for (const Step& step : slice_.steps()) {
    const Node& node = *step.node;
    const bool reads_wide =
        std::ranges::any_of(slice_.inputs_of(step), [&](size_t slot) { return is_unrounded[slot]; });
    Precision precision = as_program(node);
    if (is_wide(step) || (reads_wide && node.traits->is(kMoves | kElementwise))) {
      precision = widened(node, Precision::kWider);
      precision.rounds_results = !is_wide(step) && !node.traits->is(kMoves);
    }
    if (!replay.run(step, precision)) return std::nullopt;
    for (size_t index = 0; index < node.outputs.size(); ++index)
      is_unrounded[step.first_output + index] =
          precision.type != Precision::kOwn && !precision.rounds_results;
    replay.finish(step);
  }
  const auto found = compare(replay.at(slice_.target_slot(0))->read(), reference_, target_.part);
  return found ? std::optional(target_.error_in(*found)) : std::nullopt;
}

bool Investigation::is_cured(std::optional<double> error) const {
  return error && *error <= threshold::kErrorAfterCure * std::min(error_, 1.0);
}

// Takes as many of the lines out of `wide_` as leaves the target cured. False once too many must stay.
bool Investigation::narrow(std::span<const Line> lines) {
  for (const Line line : lines) wide_.erase(line);
  if (!wide_.empty()) {
    const auto error = error_with([&](const Step& step) { return wide_.contains(line_of(step)); });
    if (is_cured(error)) return true;
  }
  wide_.insert(lines.begin(), lines.end());
  if (lines.size() > 1)
    return narrow(lines.first(lines.size() / 2)) && narrow(lines.subspan(lines.size() / 2));
  needed_.push_back(lines.front());
  // A line of source holds a few ops, and a node only one.
  constexpr size_t kNodesPerLine = 3;
  return needed_.size() <=
         threshold::kMaxLinesToWiden * (lines_.is_node(target_.value->node->site) ? kNodesPerLine : 1);
}

// Any noise in a pass sends training another way, which is as good. Only the updates must not lose digits.
bool Investigation::feeds_weights(Line line) const {
  std::vector<bool> feeds(slice_.slot_count());
  for (const Step& step : std::views::reverse(slice_.steps())) {
    const Node& node = *step.node;
    const auto outputs = feeds.begin() + static_cast<ptrdiff_t>(step.first_output);
    const bool does = std::any_of(outputs, outputs + std::ssize(node.outputs), std::identity());
    if (does && !node.is_exact && (node.is_backward || node.reads_weights) && line_of(step) == line)
      return true;
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (does || (node.reads_weights && node.inputs[index]->node->follows_gradient))
        feeds[slice_.inputs_of(step)[index]] = true;
    }
  }
  return false;
}

std::optional<Rounding> Investigation::blame() {
  const Path path = main_path();
  if (is_excused(path)) return std::nullopt;
  std::vector<Line> lines;
  for (const Step& step : slice_.steps()) {
    if (!step.node->is_exact && wide_.insert(line_of(step)).second) lines.push_back(line_of(step));
  }
  if (lines.empty() || !narrow(lines)) return std::nullopt;
  if (std::ranges::any_of(needed_, [&](Line line) { return feeds_weights(line); })) return std::nullopt;
  const auto is_needed_layer = [&](const Step& step) {
    return step.node->traits->is(kContracts) && wide_.contains(line_of(step));
  };
  if (path.is_by_chance() && std::ranges::any_of(slice_.steps(), is_needed_layer)) return std::nullopt;
  std::optional<double> after = error_with([&](const Step& step) { return wide_.contains(line_of(step)); });
  if (!is_cured(after)) return std::nullopt;

  // The other lines may be in functions that one of them calls.
  const auto calls_the_others = [&](Line line) {
    const auto is_under = [&](const Step& step) { return lines_.is_under(step.node->site, line); };
    const auto is_callee = [&](const Step& step) { return line_of(step) != line && is_under(step); };
    if (std::ranges::none_of(slice_.steps(), is_callee)) return false;
    const std::optional<double> error = error_with(is_under);
    if (is_cured(error)) after = error;
    return is_cured(error);
  };
  if (needed_.size() > 1) {
    if (path.gain < threshold::kCancellingGain || looks_like_zero()) return std::nullopt;
    if (const auto caller = std::ranges::find_if(needed_, calls_the_others); caller != needed_.end()) {
      needed_ = {*caller};
    } else if (difference_.reference_size < threshold::kLeastTrueShare * difference_.size &&
               path.values[path.amplifier]->error >= kMaxError) {
      return std::nullopt;
    }
  }

  // Of several, the first: what follows a wide value is wide by promotion. An underflow is one op's own
  // doing. Nodes have no promotion, so there it is the one that gave the amplifier most of its error.
  const Measure* amplifier = path.values[path.amplifier];
  const Measure* chief = amplifier->underflows()                       ? amplifier
                         : lines_.is_node(amplifier->step->node->site) ? path.given()
                                                                       : nullptr;
  if (chief != nullptr)
    std::ranges::stable_partition(needed_, [&](Line line) { return line == line_of(*chief->step); });
  Rounding rounding = describe(path, needed_.front());
  rounding.error_after = after.value_or(0);
  for (const Line other : std::span(needed_).subspan(1))
    rounding.other_sites.push_back(describe(path, other).site);
  return rounding;
}

Rounding Investigation::describe(const Path& path, Line line) const {
  const auto is_on_line = [&](const Measure* value) {
    return value->step != nullptr && !value->step->node->is_exact && is_followed(value->dtype) &&
           line_of(*value->step) == line;
  };
  const auto overflows = [&](const Measure& value) { return value.overflow > 0 && is_on_line(&value); };
  if (const auto first = std::ranges::find_if(measures_, overflows); first != measures_.end()) {
    return {.site = first->step->node->site,
            .kind = RoundingKind::kOverflow,
            .dtype = first->dtype,
            .magnitude = first->overflow,
            .sink = target_.sink,
            .sink_site = target_.site,
            .error = error_};
  }
  const auto rounds = [&](const Measure* value) {
    return is_on_line(value) && !value->step->node->traits->is(kMoves);
  };
  const bool is_amplified = path.gain > kNotableGain;
  const Measure* amplifier = is_amplified ? path.values[path.amplifier] : nullptr;
  const Measure* given = path.given();
  // Nothing before the op explains what it lost, if it is the line's first or has far finer inputs.
  const bool is_own_loss =
      is_amplified && is_on_line(amplifier) &&
      (given == nullptr || amplifier->underflows() || given->error < roundoff(amplifier->dtype) / kFarFiner);

  // Of the line's values before the amplifier, the last one in the coarsest type.
  const Measure* lost = is_own_loss ? amplifier : nullptr;
  const auto consider = [&](const Measure* value) {
    if (lost == nullptr || roundoff(value->dtype) >= roundoff(lost->dtype)) lost = value;
  };
  if (!is_own_loss) {
    const size_t end = is_amplified ? path.amplifier : path.values.size();
    std::ranges::for_each(std::span(path.values).first(end) | std::views::filter(rounds), consider);
  }
  if (lost == nullptr) {
    for (const Measure& value : measures_) {
      if (is_on_line(&value)) consider(&value);
    }
  }
  if (lost == nullptr) lost = path.values.back();

  const Node& node = *lost->step->node;
  const auto times_on_path = std::ranges::count(path.values, node.site,
                                                [](const Measure* value) { return value->step->node->site; });
  const bool cancels = path.cancels();
  const bool repeats = times_on_path >= threshold::kLeastOutcomes;
  return {.site = node.site,
          .kind = lost->underflows()            ? RoundingKind::kUnderflow
                  : is_own_loss                 ? RoundingKind::kInsideOp
                  : repeats && node.is_update() ? RoundingKind::kUpdates
                  : repeats && !cancels         ? RoundingKind::kAccumulation
                  : cancels                     ? RoundingKind::kCancellation
                                                : RoundingKind::kStored,
          .dtype = lost->dtype,
          .magnitude = lost->largest,
          .amplifier = amplifier != nullptr && amplifier != lost ? amplifier->step->node->site : 0,
          .sink = target_.sink,
          .sink_site = target_.site,
          .error = error_};
}

RoundingProfile Investigation::profile() const {
  RoundingProfile profile{.sink_site = target_.site, .error = error_};
  std::map<std::pair<size_t, bool>, size_t> places;
  for (const Step& step : slice_.steps()) {
    const Measure& output = measures_[step.first_output];
    if (step.node->is_exact || !is_followed(output.dtype)) continue;
    const auto [place, is_new] = places.try_emplace(
        {lines_.module_of(step.node->site), step.node->is_backward}, profile.modules.size());
    if (is_new) profile.modules.emplace_back();
    profile.modules[place->second] = {step.node->site, output.error};
  }
  return profile;
}

}  // namespace whynan::shadow
