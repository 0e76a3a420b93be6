#include "whynan/tensor/layout.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace whynan {
namespace {

constexpr int64_t kGatherBytes = 8192;
// Below this, copying a row costs less than starting a kernel on it.
constexpr int64_t kLongRowBytes = 2048;

// Returns whether the tensor has any element.
bool validate(const TensorView& tensor) {
  if (info(tensor.dtype).kind == DTypeKind::kUnknown) {
    throw std::invalid_argument("the tensor's dtype is unknown");
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    throw std::invalid_argument("the tensor has " + std::to_string(tensor.shape.size()) + " dimensions but " +
                                std::to_string(tensor.strides.size()) + " strides");
  }
  int64_t values = info(tensor.dtype).kind == DTypeKind::kComplex ? 2 : 1;
  bool empty = false;
  bool overflows = false;
  for (const int64_t extent : tensor.shape) {
    if (extent < 0) throw std::invalid_argument("the tensor has a dimension of " + std::to_string(extent));
    empty |= extent == 0;
    overflows |= __builtin_mul_overflow(values, extent, &values);
  }
  if (empty) return false;
  if (overflows) throw std::invalid_argument("the tensor has 2^63 values or more");
  if (tensor.data == nullptr) throw std::invalid_argument("the tensor has elements but no data");
  return true;
}

}  // namespace

Layout::Layout(const TensorView& tensor)
    : origin_(static_cast<const std::byte*>(tensor.data)),
      dtype_(info(tensor.dtype).part),
      value_size_(info(dtype_).size) {
  if (!validate(tensor)) {
    count_ = 0;
    return;
  }
  if (dtype_ != tensor.dtype) insert_axis({2, value_size_});
  if (tensor.strides.empty()) {
    insert_axis({element_count(tensor.shape), info(tensor.dtype).size});
  } else {
    for (size_t i = 0; i < tensor.shape.size(); ++i) insert_axis({tensor.shape[i], tensor.strides[i]});
  }
  if (rank_ == 0) axes_[rank_++] = {1, value_size_};
  join_adjacent_axes();
}

void Layout::insert_axis(Axis axis) {
  if (axis.extent == 1) return;
  if (axis.stride == 0) {
    repeats_ *= axis.extent;
    return;
  }
  if (axis.stride < 0) {
    origin_ += (axis.extent - 1) * axis.stride;
    axis.stride = -axis.stride;
  }
  count_ *= axis.extent;
  int place = rank_++;
  for (; place > 0 && axes_[place - 1].stride > axis.stride; --place) axes_[place] = axes_[place - 1];
  axes_[place] = axis;
}

void Layout::join_adjacent_axes() {
  int last = 0;
  for (int i = 1; i < rank_; ++i) {
    if (axes_[i].stride == axes_[last].stride * axes_[last].extent) {
      axes_[last].extent *= axes_[i].extent;
    } else {
      axes_[++last] = axes_[i];
    }
  }
  rank_ = last + 1;
}

// A row is a stretch of the first axis.
template <typename RowVisitor>
void Layout::visit_rows(int64_t begin, int64_t end, RowVisitor&& visit_row) const {
  std::array<int64_t, kMaxRank> index;
  const auto [row_length, step] = axes_[0];
  int64_t column = begin % row_length;
  int64_t row_offset = 0;
  int64_t row = begin / row_length;
  for (int i = 1; i < rank_; ++i) {
    index[i] = row % axes_[i].extent;
    row /= axes_[i].extent;
    row_offset += index[i] * axes_[i].stride;
  }
  for (int64_t left = end - begin; left > 0; column = 0) {
    const int64_t count = std::min(left, row_length - column);
    visit_row(origin_ + row_offset + column * step, count);
    left -= count;
    for (int i = 1; i < rank_; ++i) {
      row_offset += axes_[i].stride;
      if (++index[i] < axes_[i].extent) break;
      row_offset -= axes_[i].extent * axes_[i].stride;
      index[i] = 0;
    }
  }
}

template <int kValueSize>
void Layout::visit_gathered(int64_t begin, int64_t end, Visitor visitor, void* context) const {
  constexpr int64_t kCapacity = kGatherBytes / kValueSize;
  alignas(64) std::array<std::byte, kGatherBytes> buffer;
  const int64_t step = axes_[0].stride;
  int64_t held = 0;
  visit_rows(begin, end, [&](const std::byte* row, int64_t count) {
    for (int64_t done = 0; done < count;) {
      const int64_t taken = std::min(count - done, kCapacity - held);
      const std::byte* from = row + done * step;
      std::byte* to = buffer.data() + held * kValueSize;
      if (step == kValueSize) {
        std::memmove(to, from, taken * kValueSize);
      } else {
        for (int64_t i = 0; i < taken; ++i) std::memcpy(to + i * kValueSize, from + i * step, kValueSize);
      }
      done += taken;
      held += taken;
      if (held == kCapacity) {
        visitor(context, buffer.data(), held);
        held = 0;
      }
    }
  });
  if (held > 0) visitor(context, buffer.data(), held);
}

void Layout::visit(int64_t begin, int64_t end, Visitor visitor, void* context) const {
  if (begin >= end) return;
  const auto [row_length, step] = axes_[0];
  if (step == value_size_ && rank_ == 1) return visitor(context, origin_ + begin * step, end - begin);
  if (step == value_size_ && row_length * step >= kLongRowBytes) {
    return visit_rows(begin, end, [&](const std::byte* row, int64_t count) { visitor(context, row, count); });
  }
  switch (value_size_) {
    case 1:
      return visit_gathered<1>(begin, end, visitor, context);
    case 2:
      return visit_gathered<2>(begin, end, visitor, context);
    case 4:
      return visit_gathered<4>(begin, end, visitor, context);
    default:
      return visit_gathered<8>(begin, end, visitor, context);
  }
}

}  // namespace whynan
