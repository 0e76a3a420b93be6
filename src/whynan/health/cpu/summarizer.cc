#include "whynan/health/cpu/summarizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>

#include "whynan/tensor/float_format.h"

namespace whynan::cpu {
namespace {

// The host may flush denormals, round another way or trap; and it may read the exception flags, as NumPy
// does.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&host_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&host_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

 private:
  std::fenv_t host_;
};

void absorb(Tally& total, const Tally& part) {
  total.nan += part.nan;
  total.neg_inf += part.neg_inf;
  total.pos_inf += part.pos_inf;
  if (part.finite == 0) return;
  const auto before = static_cast<long double>(total.finite);
  total.finite += part.finite;
  total.negative += part.negative;
  total.zero += part.zero;
  total.subnormal += part.subnormal;
  total.min = std::min(total.min, part.min);
  total.max = std::max(total.max, part.max);
  const long double gap = part.mean - total.mean;
  const long double step =
      gap * (static_cast<long double>(part.finite) / static_cast<long double>(total.finite));
  total.mean += step;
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

  Tally sum(const std::byte* block, int64_t count, bool padded_with_nan) {
    expect_non_finite_ |= padded_with_nan;
    constexpr int kMaxPasses = 8;  // a guard for data that changes meanwhile; other data needs five at most
    Tally tally;
    for (int pass = 0; pass < kMaxPasses; ++pass) {
      const BlockSums sums =
          (expect_non_finite_ ? kernels_.sum_any : kernels_.sum_finite)(block, count, frame_);
      if (!expect_non_finite_ && !std::isfinite(sums.squares)) {
        expect_non_finite_ = true;
        continue;
      }
      const int64_t finite = count - sums.nan - sums.neg_inf - sums.pos_inf;
      tally = {sums.nan,  sums.neg_inf,   sums.pos_inf, finite,   sums.negative,
               sums.zero, sums.subnormal, sums.min,     sums.max, sums.min};
      if (finite == 0 || sums.min == sums.max || (scale_suits(sums) && center_suits(sums, tally))) break;
    }
    expect_non_finite_ = tally.finite < count;
    return tally;
  }

 private:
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
    tally.mean = std::clamp((sums.scaled_center + offset) * unscale, tally.min, tally.max);
    frame_.center = static_cast<double>(tally.mean);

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
  Frame frame_;
  long double allowance_ = 0;  // the excess that the blocks so far leave room for
};

class Summarizer {
 public:
  Summarizer(const Kernels& kernels, DType dtype, bool precise)
      : kernels_(kernels.of(dtype)),
        in_place_(kernels_.sum_any != nullptr && (!precise || dtype == DType::kFloat64)),
        native_(kernels_, float_format(dtype).smallest_normal()),
        widened_(kernels.of(DType::kFloat64), std::bit_cast<uint64_t>(info(dtype).smallest_normal)) {}

  void add(const std::byte* values, int64_t count) {
    const int64_t size = kernels_.value_size;
    int64_t bytes = count * size;
    while (bytes > 0) {
      const bool whole_grains = in_place_ && bytes >= kGrainBytes;
      const int64_t taken = whole_grains ? std::min(bytes - bytes % kGrainBytes, kBlockBytes)
                                         : std::min(bytes, kWidenedCount * size);
      absorb(total_,
             whole_grains ? native_.sum(values, taken / size, false) : sum_widened(values, taken / size));
      values += taken;
      bytes -= taken;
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
            .mean = integers.min + above_min.mean,
            .m2 = above_min.m2};
  }

  Tally sum_buffer(int64_t count) {
    constexpr int64_t kGrain = kGrainBytes / sizeof(double);
    const int64_t padding = (kGrain - count % kGrain) % kGrain;
    std::fill_n(buffer_.data() + count, padding, std::numeric_limits<double>::quiet_NaN());
    Tally tally =
        widened_.sum(reinterpret_cast<const std::byte*>(buffer_.data()), count + padding, padding > 0);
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
[[gnu::noinline]] Health combine(Tally total, std::span<const Tally> others) {
  for (const Tally& part : others) absorb(total, part);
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
  health.mean = static_cast<double>(total.mean);
  health.m2 = total.m2;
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

Health to_health(const Tally& first, std::span<const Tally> others) {
  const DefaultFloatEnvironment environment;
  return combine(first, others);
}

}  // namespace whynan::cpu
