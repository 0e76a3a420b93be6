#include "whynan/health/cpu/summarizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "whynan/health/cpu/float_environment.h"
#include "whynan/tensor/float_format.h"

namespace whynan::cpu {
namespace {

void absorb(Tally& total, const Tally& part) {
  total.nan += part.nan;
  total.neg_inf += part.neg_inf;
  total.pos_inf += part.pos_inf;
  if (part.finite == 0) return;
  if (total.finite == 0) total.min = part.min;
  const auto before = static_cast<long double>(total.finite);
  total.finite += part.finite;
  total.negative += part.negative;
  total.zero += part.zero;
  total.subnormal += part.subnormal;
  const long double min = std::min(total.min, part.min);
  total.mean_above_min += total.min - min;
  total.min = min;
  total.max = std::max(total.max, part.max);
  const long double gap = part.min - min + part.mean_above_min - total.mean_above_min;
  const long double step =
      gap * (static_cast<long double>(part.finite) / static_cast<long double>(total.finite));
  total.mean_above_min += step;
  total.m2 += part.m2 + gap * step * before;
}

// Runs one type's block kernels. Each block is first tried in the way that suited the last, which nearly
// always holds; if the sums show otherwise, the block is summed again from the cache.
class BlockSummer {
 public:
  BlockSummer(const TypeKernels& kernels, uint64_t smallest_normal)
      : kernels_(kernels), in_double_(kernels.value_size == sizeof(double)) {
    frame_.smallest_normal = smallest_normal;
  }

  Tally sum(const Block& block, bool padded_with_nan) {
    const int64_t count = block.bytes() / kernels_.value_size;
    expect_non_finite_ |= padded_with_nan;
    constexpr int kMaxPasses = 10;  // reached only by data that changes meanwhile
    Tally tally;
    for (int pass = 0; pass < kMaxPasses; ++pass) {
      const BlockSums sums = kernel()(block, frame_);
      expect_non_finite_ |= sums.met_non_finite;
      expect_below_normal_ |= sums.met_below_normal;
      if (sums.met_non_finite || sums.met_below_normal) continue;
      const int64_t finite = count - sums.nan - sums.neg_inf - sums.pos_inf;
      tally = {sums.nan,  sums.neg_inf,   sums.pos_inf, finite,  sums.negative,
               sums.zero, sums.subnormal, sums.min,     sums.max};
      if (finite == 0 || sums.min == sums.max || (scale_suits(sums) && center_suits(sums, tally))) break;
    }
    expect_non_finite_ = tally.finite < count;
    expect_below_normal_ = tally.zero + tally.subnormal > 0;
    return tally;
  }

 private:
  [[nodiscard]] BlockKernel kernel() const {
    if (expect_non_finite_) return kernels_.sum_by(Method::kAny);
    if (frame_.scale == 1) {
      const BlockKernel normal = kernels_.sum_by(Method::kNormal);
      const BlockKernel uncentered = kernels_.sum_by(Method::kUncentered);
      if (normal != nullptr && !expect_below_normal_) return normal;
      if (uncentered != nullptr && frame_.center == 0) return uncentered;
    }
    return kernels_.sum_by(Method::kFinite);
  }

  // With the largest value within 2^20 of 1, a float holds the square of every deviation that matters.
  bool scale_suits(const BlockSums& sums) {
    const double largest = std::max(-sums.min, sums.max);
    const double scaled = largest * frame_.scale;
    if (scaled >= 0x1p-20 && scaled <= 0x1p20) return true;
    const int limit = in_double_ ? 1022 : 126;
    const double scale = std::ldexp(1.0, std::clamp(-std::ilogb(largest), -limit, limit));
    if (scale == frame_.scale) return true;
    frame_.scale = scale;
    frame_.center = sums.min / 2 + sums.max / 2;
    return false;
  }

  // Rounding errors grow with the squares, which exceed m2 as far as the center misses the mean.
  bool center_suits(const BlockSums& sums, Tally& tally) {
    const long double offset = sums.deviations / static_cast<long double>(tally.finite);
    const long double unscale = 1.0L / frame_.scale;
    const long double excess = offset * sums.deviations * unscale * unscale;
    tally.m2 = std::max(0.0L, sums.squares * unscale * unscale - excess);
    const long double above_min = sums.scaled_center * unscale - tally.min + offset * unscale;
    tally.mean_above_min = std::clamp(above_min, 0.0L, tally.max - tally.min);
    const long double mean = tally.min + tally.mean_above_min;
    const bool zero_would_do = mean * mean * static_cast<long double>(tally.finite) < tally.m2 / 5;
    frame_.center = zero_would_do ? 0 : static_cast<double>(mean);

    const long double allowance = allowance_ + tally.m2 / 4 - excess;
    // No center can be nearer than its own precision. Deviations that small are summed exactly.
    const bool nearest =
        std::abs(offset) <= std::abs(sums.scaled_center) * (in_double_ ? 0x1p-53L : 0x1p-24L);
    if (allowance < 0 && !nearest) return false;
    allowance_ = std::max(0.0L, allowance);
    return true;
  }

  const TypeKernels& kernels_;
  bool in_double_;
  bool expect_non_finite_ = false;
  bool expect_below_normal_ = false;
  Frame frame_;
  long double allowance_ = 0;  // the excess that the blocks so far leave room for
};

class Summarizer {
 public:
  Summarizer(const Kernels& kernels, DType dtype, bool precise)
      : kernels_(kernels.of(dtype)),
        in_place_(kernels_.sum_by(Method::kAny) != nullptr && (!precise || dtype == DType::kFloat64)),
        native_(kernels_, float_format(dtype).smallest_normal()),
        widened_(kernels.of(DType::kFloat64), std::bit_cast<uint64_t>(info(dtype).smallest_normal)) {}

  void add(const std::byte* values, int64_t count) {
    const int64_t size = kernels_.value_size;
    const int64_t gap = in_place_ ? Block::quarter(count * size) : 0;
    for (int64_t at = 0; at < gap; at += Block::kMaxBytesEach) {
      const Block block{values + at, gap, std::min(Block::kMaxBytesEach, gap - at)};
      absorb(total_, native_.sum(block, false));
    }
    for (int64_t done = Block::kStreams * gap / size; done < count; done += kWidenedCount) {
      absorb(total_, sum_widened(values + done * size, std::min(kWidenedCount, count - done)));
    }
  }

  [[nodiscard]] const Tally& total() const { return total_; }

 private:
  static constexpr int64_t kWidenedCount = 2048;

  Tally sum_widened(const std::byte* values, int64_t count) {
    if (kernels_.widen != nullptr) {
      kernels_.widen(values, count, buffer_.data());
      return sum_buffer(count);
    }
    const IntegerSums integers = kernels_.widen_integers(values, count, buffer_.data());
    const Tally above_min = sum_buffer(count);
    return {.finite = count,
            .negative = integers.negative,
            .zero = integers.zero,
            .min = integers.min,
            .max = integers.max,
            .mean_above_min = above_min.mean_above_min,
            .m2 = above_min.m2};
  }

  Tally sum_buffer(int64_t count) {
    constexpr int64_t kGrain = Block::kStreams * Block::kGrainBytes / sizeof(double);
    const int64_t padding = (kGrain - count % kGrain) % kGrain;
    std::fill_n(buffer_.data() + count, padding, std::numeric_limits<double>::quiet_NaN());
    const auto* bytes = reinterpret_cast<const std::byte*>(buffer_.data());
    const int64_t gap = Block::quarter((count + padding) * int64_t{sizeof(double)});
    Tally tally = widened_.sum({bytes, gap, gap}, padding > 0);
    tally.nan -= padding;
    return tally;
  }

  const TypeKernels& kernels_;
  bool in_place_;
  BlockSummer native_;
  BlockSummer widened_;
  Tally total_;
  alignas(64) std::array<double, kWidenedCount> buffer_;
};

// Not inlined, or the compiler could move arithmetic to where the host's environment applies.
[[gnu::noinline]] Health combine(Tally total, std::span<const Tally> others, int64_t repeats) {
  for (const Tally& part : others) absorb(total, part);
  for (int64_t* counter : {&total.nan, &total.neg_inf, &total.pos_inf, &total.finite, &total.negative,
                           &total.zero, &total.subnormal}) {
    *counter *= repeats;
  }
  Health health;
  health.known = Health::kAll;
  health.has_nan = total.nan > 0;
  health.has_pos_inf = total.pos_inf > 0;
  health.has_neg_inf = total.neg_inf > 0;
  health.count = total.nan + total.neg_inf + total.pos_inf + total.finite;
  health.nan = total.nan;
  health.neg_inf = total.neg_inf;
  health.pos_inf = total.pos_inf;
  health.negative = total.negative;
  health.zero = total.zero;
  health.positive = total.finite - total.negative - total.zero;
  health.subnormal = total.subnormal;
  // Adding zero turns -0 into +0; which of them won depends on the order of the scan.
  health.min = static_cast<double>(total.min) + 0.0;
  health.max = static_cast<double>(total.max) + 0.0;
  health.mean = std::numeric_limits<double>::quiet_NaN();
  if (total.finite == 0) return health;
  health.largest = std::max(std::abs(health.min), std::abs(health.max));
  health.min_remainder = static_cast<int32_t>(total.min - health.min);
  health.max_remainder = static_cast<int32_t>(total.max - health.max);
  health.mean = static_cast<double>(total.min + total.mean_above_min);
  health.m2 = total.m2 * static_cast<long double>(repeats);
  return health;
}

}  // namespace

Tally tally(const Layout& layout, int64_t begin, int64_t end, const Kernels& kernels, bool precise) {
  const DefaultFloatEnvironment environment;
  Summarizer summarizer(kernels, layout.dtype(), precise);
  const auto visitor = [](void* context, const std::byte* values, int64_t count) {
    static_cast<Summarizer*>(context)->add(values, count);
  };
  layout.visit(begin, end, visitor, &summarizer);
  return summarizer.total();
}

Health to_health(const Tally& first, std::span<const Tally> others, int64_t repeats) {
  const DefaultFloatEnvironment environment;
  return combine(first, others, repeats);
}

}  // namespace whynan::cpu
