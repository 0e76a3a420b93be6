#include "whynan/lineage/dependence.h"

#include <algorithm>
#include <cmath>

#include "whynan/lineage/operand_values.h"

namespace whynan {
namespace {

using namespace op_flag;

// These bound the memory and the time that running an op again may take.
constexpr int64_t kMaxRerunElements = int64_t{1} << 21U;
constexpr size_t kMaxRerunOutputs = 5;
constexpr int64_t kWorkOfARerun = 2048;
// Threads may add in another order each time.
constexpr double kRerunNoise = 1e-9;

int64_t size_of(const Operand& operand) { return info(operand.view.dtype).size; }

bool is_read_tensor(const Operand& input) { return input.storage != nullptr && !input.unread; }

ByteSet all_of(const Operand& output) { return ByteSet::of(output.view, output.offset).value_or(ByteSet()); }

// For `count` elements that go in order from one place of a dense input to one of a dense output.
void add_copied(const ByteSet& bytes, const Operand& input, int64_t from, const Operand& output, int64_t to,
                int64_t count, std::vector<ByteRange>& ranges) {
  const int64_t low = input.offset + from * size_of(input);
  const int64_t high = low + count * size_of(input);
  const auto moved = [&](int64_t byte) {
    return output.offset + (to + (std::clamp(byte, low, high) - low) / size_of(input)) * size_of(output);
  };
  for (const ByteRange& range : bytes.touching({low, high}))
    ranges.push_back({moved(range.low), moved(range.high)});
}

bool is_ids(const Operand& input) {
  return (input.view.dtype == DType::kInt64 || input.view.dtype == DType::kInt32) &&
         !input.view.shape.empty();
}

// The rows of a table that ids pick, with one tensor of ids for each of its first axes. Empty unless `picked`
// has the shape of those rows.
std::vector<int64_t> rows_at(const Operand& table, std::span<const Operand> ids, const Operand& picked) {
  const auto axes = table.view.shape;
  const auto is_like_first = [&](const Operand& one) {
    return is_ids(one) && std::ranges::equal(one.view.shape, ids[0].view.shape);
  };
  if (ids.empty() || ids.size() > axes.size() || !is_dense(table.view) ||
      !std::ranges::all_of(ids, is_like_first))
    return {};
  Shape shape(ids[0].view.shape.begin(), ids[0].view.shape.end());
  shape.insert(shape.end(), axes.begin() + std::ssize(ids), axes.end());
  // With as many ids as rows, the same shapes would fit another axis.
  if (shape[0] == axes[0] || !std::ranges::equal(shape, picked.view.shape) ||
      ids[0].elements() > ByteSet::kMaxRanges)
    return {};
  std::vector<int64_t> rows(static_cast<size_t>(ids[0].elements()));
  for (size_t axis = 0; axis < ids.size(); ++axis) {
    const TensorView& view = ids[axis].view;
    walk(view, view.shape, [&](size_t position, int64_t offset) {
      const auto id = static_cast<int64_t>(load_at(view, offset));
      rows[position] = rows[position] * axes[axis] + (id < 0 ? id + axes[axis] : id);
      return true;
    });
  }
  return rows;
}

// For an op that reads or writes some rows of a table, which may be far too large to run the op again.
std::optional<ByteSet> by_rows(const OpCall& call, std::span<const MarkedInput> marked,
                               const Operand& output) {
  if (!call.op.is(kMoves) || call.op.is(kElementwise) || marked.size() != 1 || marked[0].operand != 0 ||
      call.inputs.size() < 2 || !is_dense(output.view))
    return std::nullopt;
  const Operand& table = call.inputs[0];
  const Operand& picked = table.written ? call.inputs.back() : output;
  const std::vector<int64_t> rows =
      rows_at(table, call.inputs.subspan(1, call.inputs.size() - (table.written ? 2 : 1)), picked);
  if (rows.empty()) return std::nullopt;
  const int64_t width = picked.elements() / std::ssize(rows);
  std::vector<ByteRange> ranges;
  for (int64_t position = 0; const int64_t row : rows) {
    if (table.written) {
      const int64_t low = table.offset + row * width * size_of(table);
      ranges.push_back({low, low + width * size_of(table)});
    } else if (std::ssize(ranges) <= ByteSet::kMaxRanges) {
      add_copied(*marked[0].bytes, table, row * width, output, position++ * width, width, ranges);
    }
  }
  ByteSet bytes = ByteSet::of(std::move(ranges));
  if (!table.written) return bytes;
  ByteSet left = *marked[0].bytes;
  left.remove(bytes);
  return left;
}

// From 1 to 2, and different for each element, since a softmax does not notice a shift of them all.
double jitter(size_t position, size_t operand, bool is_second) {
  const uint64_t seed = (position * 16 + operand) * 2 + (is_second ? 2 : 1);
  return 1 + static_cast<double>(seed * seed * 0x9E3779B97F4A7C15U >> 48U) / 65536;
}

std::vector<double> stand_in(const OpCall& call, size_t index, const MarkedInput* marked, bool is_second) {
  const Operand& input = call.inputs[index];
  // What the op has overwritten is gone.
  const bool is_gone = input.unread || input.written;
  std::vector<double> values = is_gone ? std::vector<double>(static_cast<size_t>(input.elements()), 1)
                                       : values_of(input.view, input.view.shape);
  if (marked == nullptr) return values;
  const double raw_size = call.op.is(kDecides | kCompares) ? 1e30 : 1;
  walk(input.view, input.view.shape, [&](size_t position, int64_t offset) {
    const int64_t low = input.offset + offset;
    if (!marked->is_whole && !marked->bytes->covers({low, low + size_of(input)})) return true;
    double& value = values[position];
    const double change = jitter(position, index, is_second) * (is_second ? -1 : 1);
    if (!marked->is_computed) {
      value = change * raw_size;
    } else if (std::isfinite(value)) {
      value += change * std::max(1.0, std::abs(value) / 4);
    }
    return true;
  });
  return values;
}

bool differ(double a, double b) {
  if (!std::isfinite(a) || !std::isfinite(b)) return class_of(a) != class_of(b);
  return std::abs(a - b) > kRerunNoise * std::max(std::abs(a), std::abs(b));
}

// Runs the op twice, with other values in the marked elements.
std::optional<ByteSet> by_rerun(const OpCall& call, std::span<const MarkedInput> marked, size_t index,
                                int64_t& work) {
  const Operand& output = call.outputs[index];
  const auto is_complex = [](const Operand& one) { return info(one.view.dtype).kind == DTypeKind::kComplex; };
  int64_t elements = output.elements();
  for (const Operand& input : call.inputs) elements += input.elements();
  if (!call.rerun || call.outputs.size() > kMaxRerunOutputs || elements > kMaxRerunElements ||
      is_complex(output) || std::ranges::any_of(call.inputs, is_complex))
    return std::nullopt;
  work += elements + kWorkOfARerun;
  std::array<std::vector<double>, 2> results;
  for (std::vector<double>& result : results) {
    std::vector<std::vector<double>> values(call.inputs.size());
    std::vector<double*> pointers(call.inputs.size());
    for (size_t input = 0; input < call.inputs.size(); ++input) {
      if (call.inputs[input].storage == nullptr || !is_inexact(call.inputs[input].view.dtype)) continue;
      const auto own = std::ranges::find(marked, input, &MarkedInput::operand);
      values[input] = stand_in(call, input, own != marked.end() ? &*own : nullptr, &result != results.data());
      pointers[input] = values[input].data();
    }
    result.resize(static_cast<size_t>(output.elements()));
    if (!call.rerun(pointers, index, result)) return std::nullopt;
  }
  std::vector<ByteRange> ranges;
  walk(output.view, output.view.shape, [&](size_t position, int64_t offset) {
    if (!differ(results[0][position], results[1][position])) return true;
    const int64_t low = output.offset + offset;
    if (ranges.empty() || ranges.back().high != low) ranges.push_back({low, low});
    ranges.back().high += size_of(output);
    return true;
  });
  return ByteSet::of(std::move(ranges));
}

// Whether an elementwise op cannot drop the marked operand's value, as a select or a product with 0 can.
bool always_passes_on(const OpCall& call, const MarkedInput& marked) {
  if (call.op.is(kSelects | kTests) || call.op.picking_operand >= 0) return false;
  if (call.op.is(kCompares) || std::ranges::count(call.inputs, false, &Operand::unread) == 1) return true;
  if (call.op.formula == nullptr || call.inputs.size() != 2 || !call.inputs[marked.operand].has_values())
    return std::ranges::count_if(call.inputs, is_read_tensor) == 1;
  const Operand& other = call.inputs[1 - marked.operand];
  if (call.op.formula(0, 2) != call.op.formula(0, 3)) return true;
  if (other.storage == nullptr) return load_at(other.view, 0) != 0;
  return other.storage == call.inputs[marked.operand].storage || marked.is_whole
             ? other.elements() > 1 || load_at(other.view, 0) != 0
             : other.has_values() && !other.written && summary_of(other).zero == 0;
}

// Whether every element of the first output depends on some element of this operand.
bool spreads(const OpCall& call, const MarkedInput& marked) {
  const Operand& input = call.inputs[marked.operand];
  const bool is_alone = std::ranges::count_if(call.inputs, is_read_tensor) == 1;
  const int64_t results = call.outputs[0].elements();
  if (!marked.is_whole) return is_alone && results == 1 && call.op.is(kArithmetic);
  if (call.op.is(kMoves))
    return marked.operand == 0 && (call.op.is(kLooksUp) || (is_alone && results <= input.elements()));
  if (!input.has_values()) return is_alone && call.op.is(kArithmetic);
  if (call.op.is(kContracts)) return true;
  return marked.operand == 0 && (call.op.is(kArithmetic | kLoss | kNormalisesRow | kMeasures | kDecides) ||
                                 call.op.divides_by_norm || call.op.checks_values);
}

// What the op's traits alone can tell.
ByteSet by_traits(const OpCall& call, const MarkedInput& marked) {
  const Operand& input = call.inputs[marked.operand];
  const Operand& output = call.outputs[0];
  // A later operand that is written is a place for a result.
  if ((input.written && marked.operand > 0) || (call.op.is(kOverwrites) && !call.op.is(kCasts))) return {};
  if (!call.op.is(kElementwise)) return spreads(call, marked) ? all_of(output) : ByteSet();
  if (!always_passes_on(call, marked)) return {};
  if (marked.is_whole) return all_of(output);
  if (input.elements() != output.elements() || !is_dense(input.view) || !is_dense(output.view)) return {};
  std::vector<ByteRange> ranges;
  add_copied(*marked.bytes, input, 0, output, 0, input.elements(), ranges);
  return ByteSet::of(std::move(ranges));
}

}  // namespace

ByteSet dependent_bytes(const OpCall& call, std::span<const MarkedInput> marked, size_t output,
                        int64_t& work) {
  const MarkedInput& first = marked.front();
  if (std::optional<ByteSet> rows = by_rows(call, marked, call.outputs[output])) {
    work += call.inputs[1].elements() + std::ssize(rows->ranges());
    return std::move(*rows);
  }
  const bool has_floats = std::ranges::any_of(
      marked, [&](const MarkedInput& input) { return call.inputs[input.operand].has_values(); });
  // A cast needs no second run, and two runs of a comparison may agree by chance.
  const bool is_plain = first.is_whole && call.op.is(kCasts | kCompares);
  if (has_floats && !is_plain) {
    if (std::optional<ByteSet> found = by_rerun(call, marked, output, work)) return std::move(*found);
  }
  ByteSet bytes;
  for (const MarkedInput& input : output == 0 ? marked : marked.first(0)) bytes.add(by_traits(call, input));
  return bytes;
}

}  // namespace whynan
