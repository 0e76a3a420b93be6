#include "whynan/health/device/plan.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "whynan/tensor/layout.h"
#include "whynan/tensor/walk.h"

namespace whynan::device {
namespace {

// Enough for each thread to have all its loads in flight once.
constexpr int64_t kBytesForBlock = 16 << 10;
constexpr int64_t kValuesForBlock = 4 << 10;
// Up to here, a rare examination by one block costs less than a second launch for every op.
constexpr int64_t kMaxSmallValues = 32 << 10;

// Fills a job beyond its counts, which change only once a whole probe has fitted.
class Planner {
 public:
  Planner(Job& job, int most_blocks) : job_(job), most_blocks_(most_blocks), axis_count_(job.axis_count) {}

  bool fill(Part& part, const Subject& subject, bool examines) {
    const Layout layout(subject.view);
    const DTypeInfo& type = info(layout.dtype());
    const bool is_float = type.kind == DTypeKind::kFloat;
    part = {.lowest = layout.origin(),
            .data = static_cast<const std::byte*>(subject.view.data),
            .stored = layout.count(),
            .count = layout.count() * layout.repeats(),
            .type = {layout.dtype(), type.kind, static_cast<uint8_t>(type.size)},
            .depth = subject.depth == Depth::kCheck && !is_float ? Depth::kSummary : subject.depth,
            .probe = static_cast<uint8_t>(job_.probe_count)};
    if (part.count == 0) return true;
    auto offsets = reinterpret_cast<uintptr_t>(part.lowest);
    for (const Layout::Axis& axis : layout.axes()) offsets |= static_cast<uintptr_t>(axis.stride);
    if (offsets % type.size != 0) throw std::invalid_argument("the tensor's elements are not aligned");
    if (is_float && part.depth != Depth::kNone) add_stored_axes(part, layout);
    if (!is_float || examines) part.by_index = axes_by_index(subject.view, subject.view.shape);
    return fits();
  }

  Axes axes_by_index(const TensorView& view, ShapeView shape) {
    if (view.strides.empty() && element_count(view.shape) == element_count(shape)) return {};
    const int64_t size = info(info(view.dtype).part).size;
    const Shape strides = strides_for(view, shape);
    const int first = axis_count_;
    Axis run{info(view.dtype).size / size, size};
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (shape[axis] == 1) continue;
      if (strides[axis] == run.extent * run.stride) {
        run.extent *= shape[axis];
        continue;
      }
      if (run.extent > 1) push(run);
      run = {shape[axis], strides[axis]};
    }
    if (axis_count_ > first || run.stride != size) push(run);
    return since(first);
  }

  [[nodiscard]] int blocks_for(int64_t amount, int64_t for_block) const {
    return static_cast<int>(std::clamp<int64_t>(amount / for_block, 1, most_blocks_));
  }
  [[nodiscard]] bool fits() const { return axis_count_ <= kMaxAxes; }
  [[nodiscard]] int axis_count() const { return axis_count_; }

 private:
  void add_stored_axes(Part& part, const Layout& layout) {
    const std::span<const Layout::Axis> axes = layout.axes();
    const bool has_rows = axes[0].stride == part.type.size;
    if (has_rows && axes.size() == 1) return;
    const int64_t row_bytes = axes[0].extent * part.type.size;
    auto offsets = reinterpret_cast<uintptr_t>(part.lowest) | static_cast<uintptr_t>(row_bytes);
    for (const Layout::Axis& axis : axes.subspan(1)) offsets |= static_cast<uintptr_t>(axis.stride);
    part.packed = has_rows && offsets % kPackBytes == 0;
    const int first = axis_count_;
    push(part.packed ? Axis{row_bytes / kPackBytes, kPackBytes} : Axis{axes[0].extent, axes[0].stride});
    for (const Layout::Axis& axis : axes.subspan(1)) push({axis.extent, axis.stride});
    part.in_memory = since(first);
  }

  void push(Axis axis) {
    if (axis_count_++ < kMaxAxes) job_.axes[axis_count_ - 1] = axis;
  }
  [[nodiscard]] Axes since(int first) const {
    return {static_cast<uint8_t>(first), static_cast<uint8_t>(axis_count_ - first)};
  }

  Job& job_;
  int most_blocks_;
  int axis_count_;
};

long double value_of_key(int64_t key, DType dtype) {
  if (info(dtype).kind == DTypeKind::kUnsigned) return static_cast<uint64_t>(key) ^ uint64_t { 1 } << 63U;
  if (info(dtype).kind != DTypeKind::kFloat || key == 0) return key;
  const FloatFormat format = float_format(dtype);
  const double size = decode(format, static_cast<uint64_t>(std::abs(key) - (format.has_sign() ? 0 : 1)));
  return key < 0 ? -size : size;
}

void add_finite_values(Health& health, const Tally& tally, DType dtype, int64_t times) {
  health.min = std::numeric_limits<double>::infinity();
  health.max = -health.min;
  health.mean = std::numeric_limits<double>::quiet_NaN();
  if (tally.finite == 0) return;
  const long double min = value_of_key(tally.min, dtype);
  const long double max = value_of_key(tally.max, dtype);
  health.min = static_cast<double>(min);
  health.max = static_cast<double>(max);
  health.min_remainder = static_cast<int32_t>(min - health.min);
  health.max_remainder = static_cast<int32_t>(max - health.max);
  health.largest = static_cast<double>(std::max(-min, max));
  const Moments& moments = tally.moments;
  const long double scale = std::ldexp(1.0L, kBandExponent * moments.band);
  health.mean = static_cast<double>((static_cast<long double>(moments.shift) + moments.offset) * scale);
  health.m2 = moments.m2 * scale * scale * static_cast<long double>(times);
}

}  // namespace

size_t add_probe(Job& job, const Request& request, int blocks, Result& result) {
  const auto room = static_cast<size_t>(std::min(kMaxSubjects, kMaxParts - job.part_count));
  if (room == 0) return 0;
  Planner planner(job, std::min(blocks, kMaxBlocks / kWitnessed));
  Probe probe{&result, static_cast<uint8_t>(job.part_count), 0, 0, request.examines};
  int64_t values = 0;
  for (const Subject& subject : request.subjects) values += element_count(subject.view.shape);
  probe.is_small = request.examines && values <= kMaxSmallValues;

  int axis_count = job.axis_count;
  bool summarizes = false;
  for (const Subject& subject : request.subjects.first(std::min(room, request.subjects.size()))) {
    const int index = job.part_count + probe.parts;
    Part& part = job.parts[index];
    if (!planner.fill(part, subject, request.examines)) break;
    if (probe.parts < request.witnessed)
      probe.broadcasts[probe.parts] = planner.axes_by_index(subject.view, request.subjects[0].view.shape);
    const bool is_scanned = part.depth != Depth::kNone;
    const int scan_end = job.blocks(kScanning, index) +
                         (is_scanned ? planner.blocks_for(part.stored * part.type.size, kBytesForBlock) : 0);
    const int examination_end =
        job.blocks(kExamining, index) +
        (request.examines && !probe.is_small ? planner.blocks_for(part.count, kValuesForBlock) : 0);
    if (!planner.fits() || std::max(scan_end, examination_end) > kMaxBlocks) break;
    part.blocks_end[kScanning] = static_cast<uint16_t>(scan_end);
    part.blocks_end[kExamining] = static_cast<uint16_t>(examination_end);
    ++probe.parts;
    probe.scanned_parts += is_scanned ? 1 : 0;
    summarizes = summarizes || part.depth == Depth::kSummary;
    axis_count = planner.axis_count();
  }
  // An op's tensors stay together, if a launch of their own would hold more of them.
  const bool is_whole = probe.parts == std::min<size_t>(request.subjects.size(), kMaxSubjects);
  if (probe.scanned_parts == 0 || (!is_whole && job.probe_count > 0)) return 0;

  probe.witnessed = static_cast<uint8_t>(request.witnessed <= probe.parts ? request.witnessed : 0);
  result.ready = result.witness_count = 0;
  job.probes[job.probe_count++] = probe;
  job.part_count += probe.parts;
  job.axis_count = axis_count;
  job.summarizes = job.summarizes || summarizes;
  for (int index = 0; index < probe.parts; ++index) result.readings[index].depth = Depth::kNone;
  return probe.parts;
}

void clear(Job& job) {
  job.part_count = job.probe_count = job.axis_count = job.recipe.size = 0;
  job.summarizes = false;
}

Health health_of(const Reading& reading, const TensorView& tensor) {
  if (reading.depth == Depth::kNone) return {};
  const DType dtype = info(tensor.dtype).part;
  Health health{.known = Health::kChecked,
                .count = element_count(tensor.shape) * (dtype == tensor.dtype ? 1 : 2)};
  if (reading.depth == Depth::kCheck) {
    health.has_nan = (reading.extremes.found & 1U << kNanClass) != 0;
    health.has_pos_inf = (reading.extremes.found & 1U << kPosInfClass) != 0;
    health.has_neg_inf = (reading.extremes.found & 1U << kNegInfClass) != 0;
    health.largest = static_cast<double>(value_of_key(reading.extremes.largest, dtype));
    return health;
  }
  const Tally& tally = reading.tally;
  // A scan reads a broadcast value once.
  const int64_t read =
      tally.finite + tally.bad[kNanClass] + tally.bad[kPosInfClass] + tally.bad[kNegInfClass];
  const int64_t times = read > 0 ? health.count / read : 1;
  health.known = Health::kAll;
  health.nan = tally.bad[kNanClass] * times;
  health.pos_inf = tally.bad[kPosInfClass] * times;
  health.neg_inf = tally.bad[kNegInfClass] * times;
  health.has_nan = health.nan > 0;
  health.has_pos_inf = health.pos_inf > 0;
  health.has_neg_inf = health.neg_inf > 0;
  health.negative = tally.negative * times;
  health.zero = tally.zero * times;
  health.positive = (tally.finite - tally.negative - tally.zero) * times;
  health.subnormal = tally.subnormal * times;
  add_finite_values(health, tally, dtype, times);
  return health;
}

}  // namespace whynan::device
