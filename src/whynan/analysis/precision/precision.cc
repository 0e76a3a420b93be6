#include "whynan/analysis/precision/precision.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "whynan/analysis/event_walk.h"
#include "whynan/base/source_lines.h"
#include "whynan/base/thresholds.h"
#include "whynan/base/words.h"
#include "whynan/blame/phrases.h"
#include "whynan/blame/rounding.h"
#include "whynan/health/masks.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

using namespace op_flag;

constexpr int64_t kMaxLinesBack = 12;

bool asks_for_float32(std::string_view source) {
  constexpr std::array kSpellings = {".float()", ".double()", "float32)", "float32,", "float64)"};
  return std::any_of(kSpellings.begin(), kSpellings.end(),
                     [&](const char* spelling) { return source.find(spelling) != std::string_view::npos; });
}

bool has_word(std::string_view text, std::string_view word) {
  const auto is_letter = [&](size_t at) {
    return at < text.size() && (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_');
  };
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
    if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
  }
  return false;
}

// In a float32 run, `x.float()` runs no op, so only the source tells: the op's line, or the one above it that
// last set one of its variables.
bool is_forced_wide(const Frame& frame, const std::vector<std::string>& lines) {
  if (asks_for_float32(frame.source)) return true;
  std::vector<std::string_view> seen;
  for (int64_t number = frame.line - 1; number >= std::max<int64_t>(1, frame.line - kMaxLinesBack);
       --number) {
    if (number > std::ssize(lines)) return false;
    const std::string_view line = trimmed(lines[number - 1]);
    if (line.starts_with("def ")) return false;
    const size_t equals = line.find(" = ");
    const std::string_view variable = line.substr(0, equals);
    if (equals == std::string_view::npos || std::find(seen.begin(), seen.end(), variable) != seen.end())
      continue;
    if (asks_for_float32(line) && has_word(frame.source, variable)) return true;
    seen.push_back(variable);
  }
  return false;
}

struct TrackedValue {
  double largest = 0;
  bool is_masked = false;
  size_t forced_in = 0;  // the scope that has put it in float32, if one has
};

struct Place {
  std::string name;
  Phase phase = Phase::kForward;
  OpTraits traits;
  size_t scope = 0;  // its module and function
  bool is_forced = false;
  bool is_mul = false;
  bool is_skipped = false;
};

struct Peaks {
  double made = 0;
  double carried = 0;
  int64_t elements = 0;
  size_t order = 0;
};

class Survey {
 public:
  explicit Survey(DType target) : target_(target), limit_(info(target).largest) {}

  void add(Trace& trace, const std::string& process) {
    std::unordered_map<uint32_t, Place> places;
    values_ = {};
    runs_narrow_ = false;
    walk_events(trace, process, [&](const Journal& journal, const Event& event) {
      const auto [entry, is_new] = places.try_emplace(event.site);
      if (is_new) entry->second = place_of(journal, event.site);
      add(entry->second, event);
      return true;
    });
  }

  [[nodiscard]] PrecisionAdvice advice() const {
    PrecisionAdvice advice{target_};
    std::vector<std::pair<size_t, const Key*>> overflowing;
    for (const auto& [key, peaks] : peaks_) {
      const bool is_inherited = peaks.made <= limit_ && peaks.carried > limit_;
      const double largest = std::max(peaks.made, peaks.carried);
      if (largest == 0) continue;
      advice.fits.push_back({.name = key.first,
                             .largest = largest,
                             .headroom = limit_ / largest,
                             .elements = peaks.elements,
                             .phase = key.second,
                             .inherited = is_inherited});
      if (peaks.made > limit_) overflowing.emplace_back(peaks.order, &key);
    }
    std::stable_sort(advice.fits.begin(), advice.fits.end(),
                     [](const Fit& a, const Fit& b) { return a.headroom < b.headroom; });
    std::sort(overflowing.begin(), overflowing.end());
    for (const auto& [order, key] : overflowing)
      (key->second == Phase::kBackward ? advice.keep_backward : advice.keep).push_back(key->first);
    return advice;
  }

 private:
  using Key = std::pair<std::string, Phase>;

  Place place_of(const Journal& journal, uint32_t id) {
    const Site& site = journal.site(id);
    const Stack& stack = journal.stack_of(id);
    // A loss scaler makes gradients large on purpose, and backs off where they overflow.
    const bool is_scaled = site.phase == Phase::kBackward && !journal.loss_scales.empty();
    const std::string& op = site.inner_op.empty() ? site.op : site.inner_op;
    Place result{.name = stack.name.empty() ? place(stack) : stack.name,
                 .phase = site.phase == Phase::kBackward ? Phase::kBackward : Phase::kForward,
                 .traits = op_traits(op),
                 .is_mul = op == "mul",
                 .is_skipped = is_scaled || site.phase == Phase::kOptimizer || stack.role == Role::kLoading};
    const Frame inner = stack.frames.empty() ? Frame() : stack.frames.front();
    result.scope = std::hash<std::string>()(stack.name + inner.file + inner.function) | 1U;
    if (inner.source.empty()) return result;
    const auto [file, is_new] = sources_.try_emplace(inner.file);
    if (is_new) file->second = unchanged_source(inner.file, {{inner.line, inner.source}});
    result.is_forced = is_forced_wide(inner, file->second);
    return result;
  }

  static bool is_masked(const Place& place, const Health& health, double largest, const TrackedValue& inputs,
                        double largest_mask) {
    if (!may_peak_below_zero(health, largest)) return false;
    if (largest_mask > 0) return largest * threshold::kMaxMaskShrinking >= largest_mask;
    const bool is_literal =
        place.traits.is(kMoves | kCasts) ? largest > inputs.largest : place.is_mul && inputs.largest <= 1;
    // A mask that was made outside the runtime is first seen where it is added.
    const bool is_sudden =
        place.traits.is(kKeepsMasks) && largest > threshold::kMaxMaskShrinking * inputs.largest;
    return (is_literal || is_sudden) && holds_finite_mask(health, largest);
  }

  void add(const Place& place, const Event& event) {
    TrackedValue inputs;
    double largest_mask = 0;
    for (const ValueId& id : event.inputs) {
      const TrackedValue* input = values_.find(id);
      if (input == nullptr || (&id == event.inputs.data() && place.traits.is(kTemplate))) continue;
      double& largest = input->is_masked ? largest_mask : inputs.largest;
      largest = std::max(largest, input->largest);
      if (input->forced_in == place.scope && !place.traits.is(kContracts)) inputs.forced_in = place.scope;
    }
    for (const Output& output : event.outputs) {
      if (!is_inexact(output.dtype)) continue;
      const Health& health = output.health;
      const bool is_wide = info(info(output.dtype).part).size >= 4;
      runs_narrow_ = runs_narrow_ || (!is_wide && place.traits.is(kContracts));
      const bool is_forced = is_wide && (runs_narrow_ || place.is_forced || inputs.forced_in != 0);
      TrackedValue value{.largest = largest_of(health).value_or(0), .forced_in = is_forced ? place.scope : 0};
      value.is_masked = is_masked(place, health, value.largest, inputs, largest_mask);
      if (health.has_pos_inf && info(output.dtype).largest <= limit_)
        value.largest = std::numeric_limits<double>::infinity();
      values_.set(output.value, value);
      // The later outputs of a fused op are statistics, which it keeps in float32.
      const bool is_statistic =
          &output != event.outputs.data() && place.phase == Phase::kForward && !place.traits.is(kMoves);
      if (place.is_skipped || is_statistic || is_forced) continue;
      const double top = health.knows(Health::kRange) ? std::max(health.max, 0.0) : 0;
      note(place, value.is_masked ? top : value.largest, inputs.largest, health.count);
    }
  }

  void note(const Place& place, double largest, double largest_input, int64_t elements) {
    Peaks& peaks = peaks_.try_emplace({place.name, place.phase}, Peaks{.order = peaks_.size()}).first->second;
    // Adding or copying a float32 value gives float32 by promotion. Any other op needs its operands in one
    // type.
    const bool only_carries = largest_input > limit_ && place.traits.is(kElementwise | kMoves);
    double& peak = only_carries ? peaks.carried : peaks.made;
    const bool must_narrow = largest_input > limit_ && !only_carries && std::isfinite(largest_input);
    peak = std::max({peak, largest, must_narrow ? largest_input : 0});
    peaks.elements = std::max(peaks.elements, elements);
  }

  DType target_;
  double limit_;
  RecentValues<TrackedValue> values_;
  bool runs_narrow_ = false;  // its layers are in a narrow type, so what is in float32 is meant to be
  std::map<std::string, std::vector<std::string>> sources_;
  std::map<Key, Peaks> peaks_;
};

void add_ranking(const Journal& journal, const RoundingProfile& profile, PrecisionAdvice& advice) {
  ErrorRanking& ranking =
      advice.ranking.emplace(ErrorRanking{place(journal.stack_of(profile.sink_site)),
                                          profile.error,
                                          {},
                                          std::clamp<int64_t>(profile.kept, 0, std::ssize(profile.modules)),
                                          profile.error_after});
  for (const SiteError& module : profile.modules) {
    const std::string name = module_name(journal, module.site);
    if (std::ssize(ranking.modules) < ranking.kept && std::ranges::count(advice.keep, name) == 0)
      advice.keep.push_back(name);
    ranking.modules.push_back({name, Phase::kForward, module.error});
  }
}

}  // namespace

void add_precision_advice(Trace& trace, DType target, Report& report) {
  const auto known_damage = std::ssize(trace.damage);
  Survey survey(target);
  for (const auto& [process, journal] : trace.journals) survey.add(trace, process);
  report.unwatched.insert(report.unwatched.end(), trace.damage.begin() + known_damage, trace.damage.end());
  const std::string fit = "the fit of " + std::string(info(target).name);
  if (report.thinned_events > 0)
    report.unwatched.push_back({fit + " in thinned events", report.thinned_events});
  PrecisionAdvice advice = survey.advice();
  for (const auto& [process, journal] : trace.journals) {
    const auto profile = std::ranges::find(journal.rounding_profiles, target, &RoundingProfile::as);
    if (profile != journal.rounding_profiles.end() && !advice.ranking) add_ranking(journal, *profile, advice);
  }
  if (advice.fits.empty() && !advice.ranking)
    return report.unwatched.push_back({fit + ": no magnitudes were recorded", 1});
  report.precision = std::make_shared<PrecisionAdvice>(std::move(advice));
}

}  // namespace whynan
