#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "whynan/tensor/tensor_view.h"

namespace whynan {

// A tensor's values in the order of memory, for work that does not care about their indices. Transposes and
// flips are undone, broadcasts are counted instead of read, and a complex element is two values.
class Layout {
 public:
  struct Axis {
    int64_t extent;
    int64_t stride;
  };
  // Receives `count` adjacent values, which need not be aligned.
  using Visitor = void (*)(void* context, const std::byte* values, int64_t count);

  // Throws std::invalid_argument for an unknown dtype, or a shape and strides that no tensor can have.
  explicit Layout(const TensorView& tensor);

  [[nodiscard]] DType dtype() const { return dtype_; }  // never complex
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t bytes() const { return count_ * value_size_; }
  [[nodiscard]] int64_t repeats() const { return repeats_; }         // how often the tensor holds each value
  [[nodiscard]] const std::byte* origin() const { return origin_; }  // the lowest address
  [[nodiscard]] std::span<const Axis> axes() const { return std::span(axes_).first(rank_); }

  // Visits the values numbered [begin, end). Long runs are read in place, short ones through a small buffer.
  void visit(int64_t begin, int64_t end, Visitor visitor, void* context) const;

 private:
  // Every axis kept has two or more elements, and their product fits 63 bits.
  static constexpr int kMaxRank = 64;

  void insert_axis(Axis axis);
  void join_adjacent_axes();
  template <typename RowVisitor>
  void visit_rows(int64_t begin, int64_t end, RowVisitor&& visit_row) const;
  template <int kValueSize>
  void visit_gathered(int64_t begin, int64_t end, Visitor visitor, void* context) const;

  const std::byte* origin_;
  DType dtype_;
  int value_size_;
  int rank_ = 0;
  int64_t count_ = 1;
  int64_t repeats_ = 1;
  std::array<Axis, kMaxRank> axes_;  // by rising stride
};

}  // namespace whynan
