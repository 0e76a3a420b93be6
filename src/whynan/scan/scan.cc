#include "whynan/scan/scan.h"

#include <fmt/core.h>

#include <atomic>
#include <cmath>
#include <mutex>
#include <numeric>
#include <set>

#include "whynan/analysis/precision/precision.h"
#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"
#include "whynan/health/cpu/thread_pool.h"
#include "whynan/health/scan.h"
#include "whynan/scan/judge.h"
#include "whynan/tensor/float_format.h"

namespace whynan::scan {
namespace {

using fmt::format;
using weights::StoredTensor;

// Nearly every large tensor loses a few values in a cast. It is a warning from this share of those not zero.
constexpr int64_t kFlushedOneIn = 10;

constexpr size_t kBatchTensors = 4096;
constexpr int kMaxThreads = 8;  // each may hold a piece of inflated data
constexpr int kTensorsPerThread = 4;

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

int64_t bytes_of(std::span<const StoredTensor> tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0}, std::plus(),
                               [](const StoredTensor& tensor) { return tensor.bytes; });
}

// All that is learnt by reading one tensor.
struct Reading {
  Health health = no_values();
  std::optional<Histogram> histogram;
  std::string_view excuse;  // for its infinities
  std::optional<Problem> problem;
  std::optional<Fit> fit;
  std::optional<Problem> cast_problem;
  std::exception_ptr failure;
};

class Scanner {
 public:
  explicit Scanner(const ScanSettings& settings) : settings_(settings) {
    if (!settings.as) return;
    cast_.emplace(*settings.as);
    advice_.target = *settings.as;
  }

  Report scan(std::span<const weights::Checkpoint> checkpoints) && {
    Report& report = ledger_.report;
    size_t tensors = 0;
    for (const weights::Checkpoint& checkpoint : checkpoints) {
      ledger_.add_unread(checkpoint);
      tensors += checkpoint.tensors.size();
      all_bytes_ += bytes_of(checkpoint.tensors);
    }
    ledger_.rows.reserve(tensors);
    for (const weights::Checkpoint& checkpoint : checkpoints) {
      std::span<const StoredTensor> rest = checkpoint.tensors;
      while (!rest.empty()) {
        const auto batch = rest.first(std::min(rest.size(), kBatchTensors));
        std::vector<Reading> readings = read_all(batch);
        for (size_t i = 0; i < batch.size(); ++i) add(batch[i], std::move(readings[i]));
        rest = rest.subspan(batch.size());
      }
    }
    report.summary = ledger_.rows.empty()
                         ? "found no weights that can be read"
                         : format("{} in {}, {}", counted(std::ssize(ledger_.rows), "tensor"),
                                  counted(std::ssize(files_), "file"), size_text(scanned_bytes_));
    if (cast_) {
      ledger_.add_gap("quantised tensors, in the cast", quantised_, false);
      std::stable_sort(advice_.fits.begin(), advice_.fits.end(),
                       [](const Fit& a, const Fit& b) { return a.headroom < b.headroom; });
      report.precision = std::make_shared<PrecisionAdvice>(std::move(advice_));
    }
    return std::move(ledger_).close();
  }

 private:
  // A thread for each tensor also spreads the mapping, inflating and checksums. A tensor so large that it
  // would keep the other threads waiting is split among them instead.
  std::vector<Reading> read_all(std::span<const StoredTensor> batch) {
    const int threads = std::min(cpu::usable_cores(), kMaxThreads);
    const int64_t fair_bytes = bytes_of(batch) / threads / kTensorsPerThread;
    std::vector<Reading> readings(batch.size());
    std::vector<size_t> small;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].bytes > fair_bytes) {
        readings[i] = read(batch[i], {});
      } else {
        small.push_back(i);
      }
    }
    std::atomic<size_t> next = 0;
    auto work = [&] {
      for (size_t i = next++; i < small.size(); i = next++)
        readings[small[i]] = read(batch[small[i]], {.threads = 1});
    };
    cpu::parallel_for(
        std::min(threads, static_cast<int>(small.size())),
        [](void* context, int) { (*static_cast<decltype(work)*>(context))(); }, &work);
    return readings;
  }

  Reading read(const StoredTensor& tensor, const ScanOptions& options) try {
    Reading reading;
    Health& health = reading.health;
    if (cast_ && is_inexact(tensor.dtype) && !tensor.is_quantised)
      reading.fit = Fit{.name = tensor.key, .overflowing = 0, .flushed = 0};
    int64_t bytes_left = tensor.bytes;
    tensor.read([&](const TensorView& piece, int64_t) {
      const Health part = summarize(piece, options);
      health = health.count == 0 ? part : merge(health, part);
      if (cast_ && reading.fit) cast_->count(piece, part, *reading.fit);
      const int64_t bytes = std::min(element_count(piece.shape) * info(piece.dtype).size, bytes_left);
      bytes_left -= bytes;
      advance(bytes);
    });
    advance(bytes_left);

    if (settings_.histograms) reading.histogram = sample_histogram(tensor, health.count, kHistogramSample);
    reading.excuse = excuse_for_infinities(tensor, health);
    if (reading.excuse.empty())
      reading.problem =
          health.has_non_finite() ? non_finite_problem(tensor, health) : finite_problem(tensor, health);
    if (cast_ && reading.fit) reading.cast_problem = cast_->problem(tensor, health, *reading.fit);
    return reading;
  } catch (...) {
    return {.failure = std::current_exception()};
  }

  void advance(int64_t bytes) {
    if (!settings_.progress) return;
    const std::lock_guard lock(progress_mutex_);
    settings_.progress(done_bytes_ += bytes, all_bytes_);
  }

  void add(const StoredTensor& tensor, Reading reading) {
    if (reading.failure) return add_failure(reading.failure);
    TensorRow row = row_for(tensor);
    row.health = reading.health;
    row.histogram = std::move(reading.histogram);
    if (!reading.excuse.empty()) add_excuse(tensor, reading.excuse, row);
    if (reading.problem) ledger_.add_problem(tensor, std::move(*reading.problem), row);
    if (reading.fit) add_fit(std::move(*reading.fit), row.health);
    if (reading.cast_problem) {
      ledger_.add_problem(tensor, std::move(*reading.cast_problem), row);
      advice_.keep.push_back(tensor.key);
    }
    if (tensor.is_quantised && row.note.empty()) row.note = "block scales";
    quantised_ += tensor.is_quantised ? 1 : 0;
    scanned_bytes_ += tensor.bytes;
    files_.insert(tensor.file.native());
    ledger_.rows.push_back(std::move(row));
  }

  void add_failure(const std::exception_ptr& failure) try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    std::vector<std::string>& errors = ledger_.report.errors;
    if (errors.empty() || errors.back() != error.what()) errors.emplace_back(error.what());
  }

  void add_excuse(const StoredTensor& tensor, std::string_view excuse, TensorRow& row) {
    row.note = excuse;
    ledger_.report.ignored.push_back({.op = "load",
                                      .phase = Phase::kInput,
                                      .stack = stack_for(tensor),
                                      .value = row.health.has_neg_inf ? -HUGE_VAL : HUGE_VAL,
                                      .count = row.health.neg_inf + row.health.pos_inf,
                                      .reason = row.note});
  }

  void add_fit(Fit fit, const Health& health) {
    fit.largest = health.largest;
    fit.headroom = fit.largest > 0 ? info(advice_.target).largest / fit.largest : HUGE_VAL;
    fit.elements = health.count;
    advice_.fits.push_back(std::move(fit));
  }

  const ScanSettings& settings_;
  std::optional<Cast> cast_;
  Ledger ledger_{Subject::kScan};
  PrecisionAdvice advice_;
  std::set<std::string_view> files_;
  std::mutex progress_mutex_;
  int64_t all_bytes_ = 0;
  int64_t done_bytes_ = 0;
  int64_t scanned_bytes_ = 0;
  int64_t quantised_ = 0;
};

}  // namespace
}  // namespace whynan::scan

whynan::Report whynan::scan_weights(std::span<const std::filesystem::path> paths,
                                    const ScanSettings& settings) {
  std::vector<weights::Checkpoint> checkpoints;
  std::string names;
  for (const std::filesystem::path& path : paths) {
    names += (names.empty() ? "" : ", ") + path.string();
    checkpoints.push_back(scan::open_or_note(path));
  }
  Report report = scan_opened(checkpoints, settings);
  report.trace = std::move(names);
  return report;
}

whynan::Report whynan::scan_opened(std::span<const weights::Checkpoint> checkpoints,
                                   const ScanSettings& settings) {
  return scan::Scanner(settings).scan(checkpoints);
}
