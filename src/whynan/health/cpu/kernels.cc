// g++ leaves this off on x86. Interleaving the streams makes the summary loops up to a fifth faster.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "whynan/health/cpu/kernels.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>

// Other targets would add compile time and no speed, and those with sizeless vectors cannot be class members.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "whynan/health/cpu/kernels.cc"
#include <hwy/foreach_target.h>  // must come before highway.h
#include <hwy/highway.h>

#include "whynan/health/cpu/block-inl.h"
#include "whynan/health/cpu/check-inl.h"
#include "whynan/health/cpu/compare-inl.h"
#include "whynan/health/cpu/distribution-inl.h"
#include "whynan/health/cpu/widen-inl.h"

namespace whynan::cpu::HWY_NAMESPACE {

template <DType... kTypes>
constexpr void add_floats(Kernels& kernels) {
  ((kernels.by_type[static_cast<size_t>(kTypes)] = {.value_size = float_format(kTypes).size(),
                                                    .check = FloatCheck<kTypes>::run,
                                                    .sum = block_kernels<kTypes>(),
                                                    .widen = widen_floats<kTypes>}),
   ...);
}

template <typename T, bool kIsBool = false>
constexpr void add_integer(Kernels& kernels, DType dtype) {
  kernels.by_type[static_cast<size_t>(dtype)] = {.value_size = sizeof(T),
                                                 .check = check_integers<T, kIsBool>,
                                                 .widen_integers = widen_integers<T, kIsBool>};
}

constexpr Kernels make_kernels() {
  Kernels kernels{HWY_TARGET == HWY_AVX3   ? "avx512"
                  : HWY_TARGET == HWY_AVX2 ? "avx2"
                  : HWY_TARGET == HWY_SSE4 ? "sse4"
                  : HWY_TARGET == HWY_NEON ? "neon"
                                           : "scalar",
                  find_buckets, count_beyond, compare};
  add_floats<DType::kFloat64, DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3FN,
             DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2, DType::kFloat8E5M2FNUZ, DType::kFloat8E8M0FNU,
             DType::kFloat8E4M3, DType::kFloat8E3M4, DType::kFloat8E4M3B11FNUZ>(kernels);
  add_integer<int8_t>(kernels, DType::kInt8);
  add_integer<int16_t>(kernels, DType::kInt16);
  add_integer<int32_t>(kernels, DType::kInt32);
  add_integer<int64_t>(kernels, DType::kInt64);
  add_integer<uint8_t>(kernels, DType::kUInt8);
  add_integer<uint16_t>(kernels, DType::kUInt16);
  add_integer<uint32_t>(kernels, DType::kUInt32);
  add_integer<uint64_t>(kernels, DType::kUInt64);
  add_integer<uint8_t, true>(kernels, DType::kBool);
  return kernels;
}

constexpr Kernels kKernels = make_kernels();

}  // namespace whynan::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace whynan::cpu {

std::atomic<const Kernels*> chosen_kernels = nullptr;

// Highway's own dispatch is shared by the whole process, so forcing a target there would force it on the
// host.
std::vector<const Kernels*> available_kernels() {
  const int64_t supported = hwy::SupportedTargets();
  // Asking can undo the host's hwy::DisableTargets. This restores it, as any first dispatch would.
  hwy::GetChosenTarget().Update(supported);
  const std::array<std::pair<int64_t, const Kernels*>, 5> compiled = {{
      {HWY_AVX3, HWY_CHOOSE_AVX3(kKernels)},
      {HWY_AVX2, HWY_CHOOSE_AVX2(kKernels)},
      {HWY_SSE4, HWY_CHOOSE_SSE4(kKernels)},
      {HWY_NEON, HWY_CHOOSE_NEON(kKernels)},
      {supported, HWY_CHOOSE_FALLBACK(kKernels)},
  }};
  std::vector<const Kernels*> available;
  for (const auto& [target, kernels] : compiled) {
    if (kernels == nullptr || (supported & target) == 0) continue;
    if (available.empty() || available.back() != kernels) available.push_back(kernels);
  }
  return available;
}

const Kernels& kernels_named(std::string_view name) {
  const auto same_letter = [](unsigned char given, char known) { return std::tolower(given) == known; };
  std::string names;
  for (const Kernels* kernels : available_kernels()) {
    const std::string_view known = kernels->name;
    if (name.empty() || std::equal(name.begin(), name.end(), known.begin(), known.end(), same_letter)) {
      return *kernels;
    }
    names.append(names.empty() ? "" : ", ").append(known);
  }
  throw std::invalid_argument("WHYNAN_ISA is '" + std::string(name) + "', but this processor offers " +
                              names);
}

const Kernels& choose_kernels() {
  const char* forced = std::getenv("WHYNAN_ISA");
  const Kernels& kernels = kernels_named(forced != nullptr ? forced : "");
  chosen_kernels = &kernels;
  return kernels;
}

}  // namespace whynan::cpu
#endif  // HWY_ONCE
