#include "whynan/scan/judge.h"

#include <fmt/core.h>

#include <cmath>
#include <map>

#include "whynan/base/words.h"
#include "whynan/blame/phrases.h"
#include "whynan/health/masks.h"

namespace whynan::scan {
namespace {

using fmt::format;
using weights::StoredTensor;

// An outlier is this many times the 99th percentile of the magnitudes, where those are normally distributed.
constexpr double kOutlierRatio = 1000;
constexpr double kNormalTail = 4;  // that percentile over the median, roughly
// Moments and variances are squares of what varies over orders of magnitude already.
constexpr double kStatisticOutlierRatio = 1e9;
// A smaller value does no harm, however small the others are.
constexpr double kLeastOutlier = 16;
constexpr int64_t kFewestForOutlier = 8;
constexpr int64_t kOutlierSample = 16384;
// The square of such a value is not a float32.
constexpr double kHugeWeight = 0x1p64;

// What the naming habits of the frameworks say about a tensor.
class Key {
 public:
  explicit Key(const StoredTensor& tensor) : tensor_(tensor), whole_(tensor.key) {
    whole_ = whole_.substr(0, whole_.find("/.ATTRIBUTES"));
    last_ = whole_.substr(whole_.find_last_of("./") + 1);
  }

  [[nodiscard]] bool is_weight() const { return mentions(last_, {"weight", "kernel", "w"}); }
  [[nodiscard]] bool is_bias() const { return mentions(last_, {"bias", "biases"}); }
  // Asked only where the values fit both a mask and a fault.
  [[nodiscard]] bool names_mask() const { return mentions(whole_, {"mask", "masks"}) && !is_weight(); }

  // An optimizer's state, or a running statistic.
  [[nodiscard]] bool is_statistic() const {
    if (mentions(whole_, {"optimizer", "optim", "adam", "adamw", "momentum", "mu", "nu"}) ||
        whole_.find("opt_state") != std::string_view::npos ||
        mentions(tensor_.file.filename().native(), {"optimizer", "optim"})) {
      return true;
    }
    if (is_weight()) return false;
    return mentions(last_, {"avg", "mean", "var", "variance", "moment", "velocity", "sum", "acc",
                            "accumulator", "grad", "prev", "ax", "count", "history"}) ||
           (last_ != whole_ && (last_ == "m" || last_ == "v"));
  }

  // A limit or a best score so far, which starts at an infinity.
  [[nodiscard]] bool is_bound(int64_t values) const {
    if (is_weight() || is_bias() || mentions(last_, {"avg"})) return false;
    // The parts before the last name what holds it, which may be a model called CLIP.
    return mentions(last_,
                    {"min", "max", "minimum", "maximum", "best", "worst", "low", "high", "lower", "upper",
                     "bound", "bounds", "boundaries", "edges", "limit", "threshold", "clip", "clamp"}) ||
           (values == 1 && (mentions(whole_, {"best", "const", "constant", "kth"}) || tensor_.is_in_graph));
  }

  [[nodiscard]] bool may_be_zero() const {
    if (is_bias() || names_mask() || is_statistic() ||
        mentions(whole_, {"lora", "adapter", "controlnet", "cache", "pos", "position", "positional"}) ||
        (mentions(whole_, {"zero"}) && mentions(whole_, {"point", "conv", "convs"}))) {
      return true;
    }
    const Shape& shape = tensor_.shape;
    if (std::count_if(shape.begin(), shape.end(), [](int64_t extent) { return extent > 1; }) >= 2)
      return false;
    // Of vectors, only a layer's weight is suspect: gains and single embeddings often start at zero.
    return !is_weight() || mentions(whole_, {"norm", "layernorm", "batchnorm", "bn", "ln", "embed",
                                             "embedding", "embeddings"});
  }

 private:
  const StoredTensor& tensor_;
  std::string_view whole_;
  std::string_view last_;
};

// The magnitudes that are not zero, each rounded up to its bucket's limit.
struct Bulk {
  double median = 0;
  double high = 0;  // the largest, once the top 1% or the top few are set aside
};

Bulk bulk_of(const Histogram& histogram, int64_t zeros_bucket) {
  const std::span<const double> limits = bucket_limits();
  std::map<double, int64_t> magnitudes;
  int64_t count = 0;
  for (size_t i = 0; i < histogram.buckets.size(); ++i) {
    const auto bucket = static_cast<size_t>(histogram.buckets[i]);
    if (histogram.buckets[i] == zeros_bucket) continue;
    magnitudes[limits[bucket] > 0 || bucket == 0 ? std::abs(limits[bucket]) : -limits[bucket - 1]] +=
        histogram.counts[i];
    count += histogram.counts[i];
  }
  const int64_t set_aside = std::max(count / 100, std::min<int64_t>(3, count / kFewestForOutlier));
  Bulk bulk;
  int64_t below = 0;
  for (const auto& [magnitude, in_bucket] : magnitudes) {
    if (below <= count / 2) bulk.median = magnitude;
    if (below < count - set_aside) bulk.high = magnitude;
    below += in_bucket;
  }
  return bulk;
}

Located find_largest(const StoredTensor& tensor, const Health& health) {
  return find_first(
      tensor, health.count, [&](const Health& part) { return part.largest == health.largest; },
      [&](double value) { return std::abs(value) == health.largest; });
}

Problem outlier_problem(const StoredTensor& tensor, const Health& health, const std::string& comparison) {
  const Located at = find_largest(tensor, health);
  return {
      .severity = Severity::kWarning,
      .cause = "extreme-outlier",
      .note = format("outlier {} at {}", number(at.value), subscript(at.index)),
      .harm = format("{} holds an extreme outlier", tensor.key),
      .explanation = format("{} is {}, {}", element_name(tensor, at.index), number(at.value), comparison),
      .fix = "compare with an earlier checkpoint (whynan diff): a flipped bit or a diverging run does this",
      .first = at,
      .count = 1};
}

std::optional<Problem> find_outlier(const StoredTensor& tensor, const Health& health) {
  const int64_t non_zero = health.negative + health.positive;
  if (health.largest < kLeastOutlier || non_zero < kFewestForOutlier) return {};
  const Key key(tensor);
  if ((holds_finite_mask(health, health.largest) && key.names_mask()) || key.is_bound(health.count))
    return {};
  // With at most an eighth of the values far above the rest, the largest is well above their RMS.
  const long double squares =
      health.m2 + static_cast<long double>(health.mean) * health.mean * health.finite();
  if (health.largest > 2.5L * std::sqrt(squares / non_zero) || health.largest > kHugeWeight) {
    const std::span<const double> limits = bucket_limits();
    const int64_t zeros_bucket = std::upper_bound(limits.begin(), limits.end(), 0.0) - limits.begin();
    const int64_t sample =
        kOutlierSample * std::min(health.count / non_zero, health.count / kOutlierSample + 1);
    const Bulk bulk = bulk_of(sample_histogram(tensor, health.count, sample), zeros_bucket);
    const double ratio = key.is_statistic() ? kStatisticOutlierRatio : kOutlierRatio;
    if (bulk.high > 0 &&
        health.largest > bulk.high * ratio * std::max(1.0, bulk.high / bulk.median / kNormalTail)) {
      return outlier_problem(tensor, health,
                             "while nearly all its other values are within ±" + number(bulk.high));
    }
  }
  if (std::min(-health.min, health.max) > kHugeWeight && info(tensor.dtype).part != DType::kFloat64)
    return outlier_problem(tensor, health, "whose square overflows float32");
  return {};
}

}  // namespace

std::string_view excuse_for_infinities(const StoredTensor& tensor, const Health& health) {
  if (health.has_nan || !health.has_non_finite() || tensor.is_quantised) return {};
  const Key key(tensor);
  if (key.is_bound(health.count)) return "a bound or a best score, which starts at an infinity";
  if (health.has_pos_inf) return {};
  const bool is_pattern = has_mask_pattern(health);
  if (health.finite() == 0) {
    if (key.names_mask()) return "a mask";
    const bool is_fill = health.count == 1 && !key.is_weight() && !key.is_bias() && !key.is_statistic();
    return is_fill ? "a mask's fill" : "";
  }
  if (is_additive_mask(health) && (is_pattern || !key.is_weight())) return "a mask";
  if (!is_pattern || key.is_weight()) return {};
  if (health.positive == 0) return "masked log-probabilities or penalties";
  return key.names_mask() ? "a mask" : "";
}

Problem non_finite_problem(const StoredTensor& tensor, const Health& health) {
  // In a mask that a NaN has got into, the first -inf is not the place to look.
  const bool seeks_nan = health.has_nan && health.largest == 0 && health.zero > 0;
  const bool spares_mask = health.has_pos_inf && is_zero_or_infinite(health);
  const Located at = find_first(
      tensor, health.count, [](const Health& part) { return part.has_non_finite(); },
      [&](double value) {
        return seeks_nan ? std::isnan(value) : !std::isfinite(value) && !(spares_mask && value < 0);
      });
  std::string counts;
  for (const auto& [count, name] :
       {std::pair{health.nan, "NaN"}, {health.pos_inf, "+inf"}, {health.neg_inf, "-inf"}}) {
    if (count > 0) counts += format("{}{} {}", counts.empty() ? "" : ", ", grouped(count), name);
  }
  const std::string_view unit = tensor.is_quantised ? "block scale" : "value";
  return {.cause = "non-finite-in-checkpoint",
          .note = at.index.empty() ? counts : format("{}, first at {}", counts, subscript(at.index)),
          .harm = format("{} holds {}", tensor.key, health.has_nan ? "NaN" : number(at.value)),
          .explanation =
              format("{}{} is {} ({} in {})", tensor.is_quantised ? "the scale of the block at " : "",
                     element_name(tensor, at.index), number(at.value), counts, counted(health.count, unit)),
          .fix = "load an earlier checkpoint, and watch the run or the conversion that wrote this one",
          .first = at,
          .count = health.count - health.finite()};
}

std::optional<Problem> finite_problem(const StoredTensor& tensor, const Health& health) {
  if (!is_inexact(tensor.dtype) || element_count(tensor.shape) < 2) return {};
  if (health.zero < health.count) return find_outlier(tensor, health);
  if (Key(tensor).may_be_zero()) return {};
  return Problem{
      .severity = Severity::kWarning,
      .cause = "all-zero-weight",
      .note = "all zero",
      .harm = format("{} is all zero", tensor.key),
      .explanation = format("all {} of {} are 0, so nothing passes through it",
                            counted(element_count(tensor.shape), "value"), tensor.key),
      .fix = "unless it starts at zero by design, check that it was loaded, gathered and written whole",
      .count = health.count};
}

}  // namespace whynan::scan
