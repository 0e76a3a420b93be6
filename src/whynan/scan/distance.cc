#include "whynan/scan/distance.h"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/health/cpu/kernels.h"
#include "whynan/health/scan.h"
#include "whynan/tensor/float_format.h"

namespace whynan::scan {
namespace {

constexpr int64_t kComparedValues = 1024;
// Copying this many elements costs about what a thread does.
constexpr int64_t kCopiedElements = 65536;

// Lets a tensor's values be asked for, although its reader calls back. A small tensor is copied whole. A
// large one is read by a thread, which waits in the callback until each run has been used.
class Feed {
 public:
  explicit Feed(const weights::StoredTensor& tensor) {
    if (element_count(tensor.shape) > kCopiedElements) {
      reader_ = std::thread([this, &tensor] { serve(tensor); });
      return;
    }
    read_runs(tensor, [&](const ValueRun& run) {
      copy_.insert(copy_.end(), run.data, run.data + run.bytes());
      unused_ = {copy_.data(), run.dtype, unused_.count + run.count};
      return true;
    });
    is_done_ = true;
  }

  ~Feed() {
    if (!reader_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      is_abandoned_ = true;
    }
    changed_.notify_all();
    reader_.join();
  }
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  // Lasts until the next call. Empty at the end.
  ValueRun take(int64_t most) {
    if (unused_.count == 0) {
      std::unique_lock lock(mutex_);
      is_wanted_ = true;
      changed_.notify_all();
      changed_.wait(lock, [&] { return !is_wanted_ || is_done_; });
      if (failure_) std::rethrow_exception(failure_);
      unused_ = std::exchange(offered_, {});
    }
    const ValueRun taken = unused_.part(0, most);
    unused_ = unused_.part(taken.count, unused_.count);
    return taken;
  }

 private:
  void serve(const weights::StoredTensor& tensor) {
    std::exception_ptr failure;
    try {
      read_runs(tensor, [&](const ValueRun& run) {
        const auto is_called = [&] { return is_wanted_ || is_abandoned_; };
        std::unique_lock lock(mutex_);
        changed_.wait(lock, is_called);
        offered_ = run;
        is_wanted_ = false;
        changed_.notify_all();
        changed_.wait(lock, is_called);
        return !is_abandoned_;
      });
    } catch (...) {
      failure = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    failure_ = failure;
    is_done_ = true;
    changed_.notify_all();
  }

  ValueRun unused_;
  std::vector<std::byte> copy_;
  std::mutex mutex_;
  std::condition_variable changed_;
  ValueRun offered_;
  bool is_wanted_ = false;
  bool is_done_ = false;
  bool is_abandoned_ = false;
  std::exception_ptr failure_;
  std::thread reader_;
};

// A double would round it.
bool is_long_integer(DType dtype) { return dtype == DType::kInt64 || dtype == DType::kUInt64; }

long double exact_value(const ValueRun& run, int64_t position) {
  if (!is_long_integer(run.dtype)) return run.at(position);
  uint64_t bits = 0;
  std::memcpy(&bits, run.address(position), sizeof bits);
  if (run.dtype == DType::kInt64) return static_cast<int64_t>(bits);
  return bits;
}

void widen(const ValueRun& run, double* out) {
  if (const auto kernel = cpu::active_kernels().of(run.dtype).widen) return kernel(run.data, run.count, out);
  for (int64_t i = 0; i < run.count; ++i) out[i] = run.at(i);
}

class Meter {
 public:
  explicit Meter(Tolerance tolerance) : tolerance_(tolerance) {}

  void add(const ValueRun& a, const ValueRun& b) {
    if (a.dtype != b.dtype || std::memcmp(a.data, b.data, a.bytes()) != 0) {
      if (is_long_integer(a.dtype) || is_long_integer(b.dtype)) {
        for (int64_t i = 0; i < a.count; ++i) add_pair(exact_value(a, i), exact_value(b, i), i);
      } else {
        widen(a, wide_a_.data());
        widen(b, wide_b_.data());
        for (int64_t i = 0; i < a.count; ++i) add_pair(wide_a_[i], wide_b_[i], i);
      }
    }
    position_ += a.count;
  }

  Distance distance;

 private:
  template <class Real>
  void add_pair(Real a, Real b, int64_t offset) {
    Real gap = std::abs(a - b);
    Real scale = std::max(std::abs(a), std::abs(b));
    if (!std::isfinite(gap)) [[unlikely]] {
      if (a == b || (std::isnan(a) && std::isnan(b))) return;
      gap = HUGE_VAL;
      scale = 1;
    }
    const int64_t position = position_ + offset;
    if (gap > distance.absolute.error) [[unlikely]]
      distance.absolute = {static_cast<double>(gap), position};
    if (gap > distance.relative.error * scale) [[unlikely]] {
      if (const auto error = static_cast<double>(gap / scale); error > distance.relative.error)
        distance.relative = {error, position};
    }
    const bool is_beyond = gap > tolerance_.absolute + tolerance_.relative * scale;
    if (distance.beyond == 0 && is_beyond) [[unlikely]] {
      distance.first_beyond = position;
      distance.first_a = static_cast<double>(a);
      distance.first_b = static_cast<double>(b);
    }
    distance.beyond += is_beyond ? 1 : 0;
  }

  Tolerance tolerance_;
  int64_t position_ = 0;
  alignas(64) std::array<double, kComparedValues> wide_a_;
  alignas(64) std::array<double, kComparedValues> wide_b_;
};

Tolerance tolerance_of(DType dtype) {
  if (!is_inexact(dtype)) return {};
  const DTypeInfo& type = info(dtype);
  const FloatFormat format = float_format(type.part);
  // The wide types get room for a sum in another order. Hardware may flush the subnormals of float32's range.
  return {type.epsilon * (format.size() >= 4 ? 8 : 1),
          type.smallest_normal * (format.exponent_bits >= 8 ? 1 : type.epsilon)};
}

}  // namespace

Tolerance tolerance_for(DType a, DType b) {
  const Tolerance of_a = tolerance_of(a);
  const Tolerance of_b = tolerance_of(b);
  return {std::max(of_a.relative, of_b.relative), std::max(of_a.absolute, of_b.absolute)};
}

Distance measure(const weights::StoredTensor& a, const weights::StoredTensor& b, Tolerance tolerance) {
  const auto uneven = [&] {
    return Error(
        fmt::format("{}: {} has not as many values as in {}", b.file.string(), b.key, a.file.string()));
  };
  Feed feed(a);
  Meter meter(tolerance);
  Health health = no_values();
  read_runs(b, [&](const ValueRun& run) {
    health = merge(health, summarize(run.view()));
    for (int64_t done = 0; done < run.count;) {
      const ValueRun from_a = feed.take(std::min(kComparedValues, run.count - done));
      if (from_a.count == 0) throw uneven();
      meter.add(from_a, run.part(done, from_a.count));
      done += from_a.count;
    }
    return true;
  });
  // This also lets the reader get to its checksum.
  if (feed.take(1).count > 0) throw uneven();
  meter.distance.health = health;
  return meter.distance;
}

}  // namespace whynan::scan
