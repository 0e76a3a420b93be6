#include "whynan/scan/scan.h"

#include <fmt/core.h>

#include <cmath>
#include <set>

#include "whynan/analysis/phrases.h"
#include "whynan/analysis/precision.h"
#include "whynan/base/error.h"
#include "whynan/health/scan.h"
#include "whynan/scan/judge.h"
#include "whynan/tensor/float_format.h"

namespace whynan::scan {
namespace {

using fmt::format;
using weights::StoredTensor;

// Nearly every large tensor loses a few values in a cast. It is a warning from this share of those not zero.
constexpr int64_t kFlushedOneIn = 10;

// What a cast to a float type does, rounding to the nearest and ties to even.
class Cast {
 public:
  explicit Cast(DType target) : target_(target) {
    const FloatFormat layout = float_format(target);
    const uint64_t top = layout.largest_finite();
    const double halfway = decode(layout, top) + (decode(layout, top) - decode(layout, top - 1)) / 2;
    least_overflowing_ = top % 2 == 1 ? halfway : std::nextafter(halfway, HUGE_VAL);
    least_kept_ = std::nextafter(decode(layout, 1) / 2, HUGE_VAL);
  }

  [[nodiscard]] DType target() const { return target_; }

  void count(const TensorView& piece, const Health& health, Fit& fit) const {
    int64_t overflowing = float_format(target_).has_infinity() ? 0 : health.neg_inf + health.pos_inf;
    if (health.largest >= least_overflowing_) overflowing += at_least(piece, least_overflowing_);
    fit.overflowing = fit.overflowing.value_or(0) + overflowing;
    const DTypeInfo& source = info(piece.dtype);
    if (source.smallest_normal * source.epsilon < least_kept_)
      fit.flushed =
          fit.flushed.value_or(0) + health.negative + health.positive - at_least(piece, least_kept_);
  }

  [[nodiscard]] std::optional<Problem> problem(const StoredTensor& tensor, const Health& health,
                                               const Fit& fit) const {
    const std::string_view type = info(target_).name;
    if (const int64_t count = fit.overflowing.value_or(0); count > 0) {
      const auto overflows = [&](double value) {
        return std::isinf(value) ? !float_format(target_).has_infinity()
                                 : std::abs(value) >= least_overflowing_;
      };
      const Located at = find_first(
          tensor, health.count,
          [&](const Health& part) { return overflows(part.largest) || part.has_non_finite(); }, overflows);
      return Problem{.severity = Severity::kWarning,
                     .cause = "would-overflow",
                     .note = format("{} would overflow {}", grouped(count), type),
                     .harm = format("{} would overflow {}", tensor.key, type),
                     .explanation = format("{} is {}, and {} ends at {} ({} values)",
                                           element_name(tensor, at.index), number(at.value), type,
                                           number(info(target_).largest), share_text(count, health.count)),
                     .fix = "keep this tensor in a wider type, or scale it first",
                     .first = at,
                     .count = count};
    }
    const int64_t count = fit.flushed.value_or(0);
    const int64_t non_zero = health.negative + health.positive;
    if (count == 0 || count * kFlushedOneIn < non_zero) return {};
    const Located at = find_first(
        tensor, health.count, [](const Health&) { return true; },
        [&](double value) { return value != 0 && std::abs(value) < least_kept_; });
    return Problem{.severity = Severity::kWarning,
                   .cause = "would-flush-to-zero",
                   .note = format("{} would flush to zero in {}", grouped(count), type),
                   .harm = format("{} would flush to zero in {}", tensor.key, type),
                   .explanation = format("{} is {}, which {} rounds to 0 ({} values that are not 0 now)",
                                         element_name(tensor, at.index), number(at.value), type,
                                         share_text(count, non_zero)),
                   .fix = "keep this tensor in a wider type, or scale it first",
                   .first = at,
                   .count = count};
  }

 private:
  static int64_t at_least(const TensorView& piece, double magnitude) {
    const Beyond beyond = count_beyond(piece, -magnitude, magnitude);
    return beyond.below + beyond.above;
  }

  DType target_;
  double least_overflowing_;
  double least_kept_;
};

std::string size_text(int64_t bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  double size = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  for (; size >= 999.5; size /= 1000) prefixes.remove_prefix(1);
  return format("{:.3g} {}B", size, prefixes[0]);
}

class Scanner {
 public:
  explicit Scanner(const ScanSettings& settings) : settings_(settings) {
    if (settings.as) cast_.emplace(*settings.as);
  }

  Report scan(std::span<const std::filesystem::path> paths) && {
    Report& report = ledger_.report;
    std::vector<std::vector<StoredTensor>> checkpoints;
    size_t tensors = 0;
    for (const std::filesystem::path& path : paths) {
      report.trace += (report.trace.empty() ? "" : ", ") + path.string();
      tensors += checkpoints.emplace_back(ledger_.open(path)).size();
      for (const StoredTensor& tensor : checkpoints.back()) all_bytes_ += tensor.bytes;
    }
    ledger_.rows.reserve(tensors);
    for (const std::vector<StoredTensor>& checkpoint : checkpoints) {
      for (const StoredTensor& tensor : checkpoint) {
        try {
          add(tensor);
        } catch (const Error& error) {
          if (report.errors.empty() || report.errors.back() != error.what())
            report.errors.emplace_back(error.what());
        }
        done_bytes_ += tensor.bytes;
      }
    }
    report.summary = ledger_.rows.empty()
                         ? "no tensor was scanned"
                         : format("{} in {}, {}", counted(std::ssize(ledger_.rows), "tensor"),
                                  counted(std::ssize(files_), "file"), size_text(scanned_bytes_));
    if (cast_) {
      ledger_.add_gap("quantised tensors, in the cast", quantised_, false);
      advice_.target = cast_->target();
      std::stable_sort(advice_.fits.begin(), advice_.fits.end(),
                       [](const Fit& a, const Fit& b) { return a.headroom < b.headroom; });
      report.precision = std::make_shared<PrecisionAdvice>(std::move(advice_));
    }
    return std::move(ledger_).close();
  }

 private:
  void add(const StoredTensor& tensor) {
    const Cast* cast = cast_ && is_inexact(tensor.dtype) && !tensor.is_quantised ? &*cast_ : nullptr;
    Health health = no_values();
    Fit fit{.overflowing = 0, .flushed = 0};
    tensor.read([&](const TensorView& piece, int64_t first) {
      const Health part = summarize(piece);
      health = health.count == 0 ? part : merge(health, part);
      if (cast != nullptr) cast->count(piece, part, fit);
      if (!settings_.progress) return;
      const int64_t read_bytes = (first + element_count(piece.shape)) * info(piece.dtype).size;
      settings_.progress(done_bytes_ + std::min(read_bytes, tensor.bytes), all_bytes_);
    });

    TensorRow row = row_for(tensor);
    row.health = health;
    if (settings_.histograms) row.histogram = sample_histogram(tensor, health.count, kHistogramSample);
    judge(tensor, row);
    if (cast != nullptr) add_fit(tensor, *cast, std::move(fit), row);
    if (tensor.is_quantised && row.note.empty()) row.note = "block scales";
    quantised_ += tensor.is_quantised ? 1 : 0;
    scanned_bytes_ += tensor.bytes;
    files_.insert(tensor.file.native());
    ledger_.rows.push_back(std::move(row));
  }

  void judge(const StoredTensor& tensor, TensorRow& row) {
    const Health& health = row.health;
    if (!health.has_non_finite()) {
      if (std::optional<Problem> problem = finite_problem(tensor, health))
        ledger_.add_problem(tensor, std::move(*problem), row);
      return;
    }
    row.note = excuse_for_infinities(tensor, health);
    if (row.note.empty()) return ledger_.add_problem(tensor, non_finite_problem(tensor, health), row);
    ledger_.report.ignored.push_back({.op = "load",
                                      .phase = Phase::kInput,
                                      .stack = stack_for(tensor),
                                      .value = health.has_neg_inf ? -HUGE_VAL : HUGE_VAL,
                                      .count = health.neg_inf + health.pos_inf,
                                      .reason = row.note});
  }

  void add_fit(const StoredTensor& tensor, const Cast& cast, Fit fit, TensorRow& row) {
    fit.name = tensor.key;
    fit.largest = row.health.largest;
    fit.headroom = fit.largest > 0 ? info(cast.target()).largest / fit.largest : HUGE_VAL;
    fit.elements = row.health.count;
    if (std::optional<Problem> problem = cast.problem(tensor, row.health, fit)) {
      ledger_.add_problem(tensor, std::move(*problem), row);
      advice_.keep.push_back(tensor.key);
    }
    advice_.fits.push_back(std::move(fit));
  }

  const ScanSettings& settings_;
  std::optional<Cast> cast_;
  Ledger ledger_{Subject::kScan};
  PrecisionAdvice advice_;
  std::set<std::string_view> files_;
  int64_t all_bytes_ = 0;
  int64_t done_bytes_ = 0;
  int64_t scanned_bytes_ = 0;
  int64_t quantised_ = 0;
};

}  // namespace
}  // namespace whynan::scan

whynan::Report whynan::scan_weights(std::span<const std::filesystem::path> paths,
                                    const ScanSettings& settings) {
  return scan::Scanner(settings).scan(paths);
}
