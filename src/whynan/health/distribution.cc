#include "whynan/health/distribution.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <stdexcept>

#include "whynan/health/cpu/float_environment.h"
#include "whynan/health/cpu/kernels.h"
#include "whynan/tensor/layout.h"

namespace whynan {
namespace {

using cpu::BucketGrid;

constexpr int64_t kChunk = 512;
constexpr int64_t kBuckets = 2 * BucketGrid::kFirstPositive - 1;

const BucketGrid& grid() {
  static const BucketGrid kGrid = [] {
    const std::span<const double> positive = bucket_limits().subspan(BucketGrid::kFirstPositive);
    constexpr int64_t kWidth = int64_t{1} << BucketGrid::kLowBits;
    BucketGrid grid{};
    int64_t start = BucketGrid::kLeast;
    for (int64_t& cell : grid.cells) {
      const auto limit = std::lower_bound(positive.begin(), positive.end(), std::bit_cast<double>(start));
      const int64_t distance = std::min(std::bit_cast<int64_t>(*limit) - start, kWidth);
      cell = (limit - positive.begin()) * kWidth + (kWidth - distance);
      start += kWidth;
    }
    return grid;
  }();
  return kGrid;
}

Layout layout_of(const TensorView& tensor) {
  if (tensor.device != Device::kCpu) throw std::invalid_argument("the tensor is not in CPU memory");
  return Layout(tensor);
}

// Hands the finite ones of the values [begin, end) to `use` as doubles, a chunk at a time. Returns how many
// others there were.
template <class Use>
int64_t visit_finite(const Layout& layout, int64_t begin, int64_t end, const Use& use) {
  const cpu::TypeKernels& kernels = cpu::active_kernels().of(layout.dtype());
  int64_t left_out = 0;
  auto visit = [&](const std::byte* values, int64_t count) {
    alignas(64) std::array<double, kChunk> wide;
    for (int64_t done = 0; done < count; done += kChunk) {
      const std::byte* first = values + done * kernels.value_size;
      auto last = wide.begin() + std::min(kChunk, count - done);
      const int64_t length = last - wide.begin();
      if (kernels.widen == nullptr) {
        const long double least = kernels.widen_integers(first, length, wide.data()).min;
        for (int64_t i = 0; i < length; ++i) {
          // A wider integer may have been rounded already, and must not be rounded twice.
          wide[i] = kernels.value_size < 8 ? wide[i] + static_cast<double>(least)
                                           : load_element(layout.dtype(), first + i * 8);
        }
      } else {
        kernels.widen(first, length, wide.data());
        if (kernels.check(first, length).found != 0) {
          last = std::remove_if(wide.begin(), last, [](double value) { return !std::isfinite(value); });
          left_out += length - (last - wide.begin());
        }
      }
      if (last != wide.begin()) use(std::span<const double>(wide.begin(), last));
    }
  };
  layout.visit(
      begin, end,
      [](void* context, const std::byte* values, int64_t count) {
        (*static_cast<decltype(visit)*>(context))(values, count);
      },
      &visit);
  return left_out;
}

class Counts {
 public:
  Counts(int64_t values, bool in_order) : in_order_(in_order), lanes_(values > 4 * kBuckets ? kLanes : 1) {}

  void add(const Layout& layout, int64_t begin, int64_t end) {
    total_.left_out += visit_finite(layout, begin, end, [&](std::span<const double> values) { add(values); });
  }

  Histogram times(int64_t repeats) {
    auto& counts = lanes_[0];
    for (size_t lane = 1; lane < lanes_.size(); ++lane) {
      std::transform(counts.begin(), counts.end(), lanes_[lane].begin(), counts.begin(), std::plus());
    }
    total_.buckets.resize(kBuckets + 1);
    size_t filled = 0;
    for (int64_t bucket = 0; bucket < kBuckets;
         ++bucket) {  // with no branch, since empty ones come at random
      total_.buckets[filled] = bucket;
      filled += counts[bucket] != 0 ? 1 : 0;
    }
    total_.buckets.resize(filled);
    total_.counts.resize(filled);
    for (size_t i = 0; i < filled; ++i) total_.counts[i] = counts[total_.buckets[i]] * repeats;
    total_.sum *= static_cast<double>(repeats);
    total_.squares *= static_cast<double>(repeats);
    total_.left_out *= repeats;
    return std::move(total_);
  }

 private:
  [[gnu::noinline]] void add(std::span<const double> values) {
    alignas(64) std::array<int64_t, kChunk> buckets;
    const size_t count = values.size();
    const cpu::BucketSums sums = find_buckets_(values.data(), std::ssize(values), grid_, buckets.data());
    size_t i = 0;
    for (; lanes_.size() == kLanes && i + kLanes <= count; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) ++lanes_[lane][buckets[i + lane]];
    }
    for (; i < count; ++i) ++lanes_[0][buckets[i]];
    if (!in_order_) return absorb(sums);
    for (const double value : values) absorb({value, value, value, value * value});
  }

  void absorb(const cpu::BucketSums& sums) {
    total_.min = std::min(total_.min, sums.min);
    total_.max = std::max(total_.max, sums.max);
    total_.sum += sums.sum;
    total_.squares += sums.squares;
  }

  // Neighbours count apart, so that a run of equal values does not wait on one counter.
  static constexpr size_t kLanes = 4;

  bool in_order_;
  const BucketGrid& grid_ = grid();
  decltype(cpu::Kernels::find_buckets) find_buckets_ = cpu::active_kernels().find_buckets;
  std::vector<std::array<int64_t, kBuckets>> lanes_;
  Histogram total_{.min = std::numeric_limits<double>::max(), .max = std::numeric_limits<double>::lowest()};
};

}  // namespace

std::span<const double> bucket_limits() {
  static constexpr std::array<double, kBuckets> kLimits = [] {
    std::array<double, kBuckets> limits{};
    double limit = 1e-12;
    for (int64_t index = BucketGrid::kFirstPositive; index < kBuckets; ++index, limit *= 1.1) {
      limits[index] = limit < 1e20 ? limit : std::numeric_limits<double>::max();
      limits[kBuckets - 1 - index] = -limits[index];
    }
    return limits;
  }();
  return kLimits;
}

Histogram histogram_of(const TensorView& tensor) {
  const Layout layout = layout_of(tensor);
  const cpu::DefaultFloatEnvironment environment;
  Counts counts(layout.count(), layout.count() <= kSummedInOrder);
  counts.add(layout, 0, layout.count());
  return counts.times(layout.repeats());
}

Histogram sampled_histogram_of(const TensorView& tensor, int64_t most) {
  constexpr int64_t kRun = 64;
  const Layout layout = layout_of(tensor);
  const cpu::DefaultFloatEnvironment environment;
  Counts counts(std::min(layout.count(), most), false);
  const int64_t runs = std::max<int64_t>(most / kRun, 1);
  if (layout.count() <= runs * kRun) {
    counts.add(layout, 0, layout.count());
    return counts.times(layout.repeats());
  }
  // Each run starts at another place in its share, or all would fall in the same columns.
  const int64_t share = layout.count() / runs;
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t begin = run * share + run * 40503 % (share - kRun + 1);
    counts.add(layout, begin, begin + kRun);
  }
  return counts.times(1);
}

Histogram merge(const Histogram& a, const Histogram& b) {
  Histogram merged{.min = std::min(a.min, b.min),
                   .max = std::max(a.max, b.max),
                   .sum = a.sum + b.sum,
                   .squares = a.squares + b.squares,
                   .left_out = a.left_out + b.left_out};
  std::map<int64_t, int64_t> counts;
  for (const Histogram* part : {&a, &b}) {
    for (size_t i = 0; i < std::min(part->buckets.size(), part->counts.size()); ++i) {
      counts[part->buckets[i]] += part->counts[i];
    }
  }
  for (const auto& [bucket, count] : counts) {
    merged.buckets.push_back(bucket);
    merged.counts.push_back(count);
  }
  return merged;
}

Moments moments_in_order(const TensorView& tensor) {
  const Layout layout = layout_of(tensor);
  const cpu::DefaultFloatEnvironment environment;
  const auto average = [&](auto term) {
    double sum = 0;
    const int64_t left_out = visit_finite(layout, 0, layout.count(), [&](std::span<const double> values) {
      sum = std::accumulate(values.begin(), values.end(), sum,
                            [&](double total, double value) { return total + term(value); });
    });
    return sum / static_cast<double>(layout.count() - left_out);
  };
  const double mean = average([](double value) { return value; });
  return {mean, average([mean](double value) { return (value - mean) * (value - mean); })};
}

Beyond count_beyond(const TensorView& tensor, double lower, double upper) {
  const Layout layout = layout_of(tensor);
  const cpu::DefaultFloatEnvironment environment;
  const auto kernel = cpu::active_kernels().count_beyond;
  Beyond total;
  visit_finite(layout, 0, layout.count(), [&](std::span<const double> values) {
    const cpu::BoundCounts counts = kernel(values.data(), std::ssize(values), lower, upper);
    total.below += counts.below * layout.repeats();
    total.above += counts.above * layout.repeats();
  });
  return total;
}

}  // namespace whynan
