#include "whynan/health/scan.h"

#include <algorithm>
#include <array>
#include <vector>

#include "whynan/health/cpu/kernels.h"
#include "whynan/health/cpu/summarizer.h"
#include "whynan/health/cpu/thread_pool.h"
#include "whynan/health/device/scans.h"
#include "whynan/tensor/layout.h"

namespace whynan {
namespace {

// The least work that pays for a thread. A host's threads are already spinning; whynan's own must be woken.
constexpr int64_t kHostPartBytes = int64_t{128} << 10;
constexpr int64_t kOwnCheckPartBytes = int64_t{2} << 20;
constexpr int64_t kOwnSummaryPartBytes = int64_t{1} << 20;
constexpr int kMaxParts = 64;

// Up to this many values, moments are summed in double.
constexpr int64_t kPreciseCount = 65536;

int count_parts(const Layout& layout, const ScanOptions& options, int64_t own_part_bytes) {
  const bool hosted = options.parallel_for != nullptr;
  const int64_t worthwhile = layout.bytes() / (hosted ? kHostPartBytes : own_part_bytes);
  if (worthwhile < 2 || options.threads == 1) return 1;
  int threads = options.threads > 0 ? options.threads : cpu::usable_cores();
  if (!hosted) threads = std::min(threads, cpu::usable_cores());
  return static_cast<int>(std::min<int64_t>({worthwhile, threads, kMaxParts}));
}

// Calls scan_part(index, begin, end) on equal, contiguous parts. A host that split its own op in the same way
// finds each part in the cache of the core that wrote it.
template <typename ScanPart>
void for_each_part(const Layout& layout, int parts, const ScanOptions& options, const ScanPart& scan_part) {
  if (parts == 1) return scan_part(0, 0, layout.count());
  constexpr int64_t kGrain = 256;
  const int64_t length = ((layout.count() - 1) / (parts * kGrain) + 1) * kGrain;
  auto task = [&](int index) {
    scan_part(index, index * length, std::min((index + 1) * length, layout.count()));
  };
  const ParallelFor parallel_for = options.parallel_for != nullptr ? options.parallel_for : cpu::parallel_for;
  parallel_for(
      parts, [](void* context, int index) { (*static_cast<decltype(task)*>(context))(index); }, &task);
}

Health checked(cpu::Extremes extremes, int64_t count) {
  Health health;
  health.known = Health::kChecked;
  health.has_nan = (extremes.found & cpu::Extremes::kNan) != 0;
  health.has_pos_inf = (extremes.found & cpu::Extremes::kPosInf) != 0;
  health.has_neg_inf = (extremes.found & cpu::Extremes::kNegInf) != 0;
  health.count = count;
  health.largest = extremes.largest;
  return health;
}

cpu::Extremes check_part(const Layout& layout, cpu::CheckKernel kernel, int64_t begin, int64_t end) {
  struct State {
    cpu::CheckKernel kernel;
    cpu::Extremes extremes;
  } state{kernel, {}};
  const auto visitor = [](void* context, const std::byte* values, int64_t count) {
    auto& [kernel, extremes] = *static_cast<State*>(context);
    extremes = merge(extremes, kernel(values, count));
  };
  layout.visit(begin, end, visitor, &state);
  return state.extremes;
}

[[gnu::noinline]] Health check_any_layout(const TensorView& tensor, const ScanOptions& options) {
  if (tensor.device == Device::kCuda) return device::scan_now(tensor, device::Depth::kCheck, options.stream);
  const Layout layout(tensor);
  const cpu::CheckKernel kernel = cpu::active_kernels().of(layout.dtype()).check;
  const int parts = count_parts(layout, options, kOwnCheckPartBytes);
  std::array<cpu::Extremes, kMaxParts> results;
  for_each_part(layout, parts, options, [&](int index, int64_t begin, int64_t end) {
    results[index] = check_part(layout, kernel, begin, end);
  });
  for (int i = 1; i < parts; ++i) results[0] = merge(results[0], results[i]);
  return checked(results[0], layout.count() * layout.repeats());
}

// The number of elements, if the tensor is row-major, dense and too small for threads; otherwise 0.
int64_t small_dense_count(const TensorView& tensor, int64_t element_size) {
  constexpr int64_t kLimit = 2 * kHostPartBytes;
  const bool strided = !tensor.strides.empty();
  if (strided && tensor.strides.size() != tensor.shape.size()) return 0;
  int64_t count = 1;
  for (size_t i = tensor.shape.size(); i-- > 0;) {
    const int64_t extent = tensor.shape[i];
    if (extent == 1) continue;
    if (extent <= 0 || extent >= kLimit || (strided && tensor.strides[i] != count * element_size)) return 0;
    count *= extent;
    if (count * element_size >= kLimit) return 0;
  }
  return count;
}

}  // namespace

Health check(const TensorView& tensor, const ScanOptions& options) {
  // Most calls are on tiny, dense tensors, where building a Layout would cost more than the scan.
  const cpu::TypeKernels& kernels = cpu::active_kernels().of(tensor.dtype);
  if (kernels.check != nullptr && tensor.device == Device::kCpu && tensor.data != nullptr) {
    if (const int64_t count = small_dense_count(tensor, kernels.value_size); count > 0) {
      return checked(kernels.check(static_cast<const std::byte*>(tensor.data), count), count);
    }
  }
  return check_any_layout(tensor, options);
}

Health summarize(const TensorView& tensor, const ScanOptions& options) {
  if (tensor.device == Device::kCuda)
    return device::scan_now(tensor, device::Depth::kSummary, options.stream);
  const Layout layout(tensor);
  const cpu::Kernels& kernels = cpu::active_kernels();
  // Twice the limit, so that it holds for complex elements too.
  const bool precise = layout.count() <= (layout.dtype() == tensor.dtype ? 1 : 2) * kPreciseCount;
  const int parts = count_parts(layout, options, kOwnSummaryPartBytes);
  cpu::Tally first;
  std::vector<cpu::Tally> others(parts - 1);
  for_each_part(layout, parts, options, [&](int index, int64_t begin, int64_t end) {
    (index == 0 ? first : others[index - 1]) = cpu::tally(layout, begin, end, kernels, precise);
  });
  return cpu::to_health(first, others, layout.repeats());
}

std::string_view instruction_set() { return cpu::active_kernels().name; }

}  // namespace whynan
