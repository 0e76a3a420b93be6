#include "whynan/formats/weights/array.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/tensor/walk.h"

namespace whynan::weights {
namespace {

// Leaves room to multiply by an element's size in bits.
constexpr int64_t kMaxElements = int64_t{1} << 54U;

template <class Word, class Swap>
void swap_words(std::string& bytes, Swap swap) {
  for (char *at = bytes.data(), *end = at + bytes.size(); at != end; at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, at, sizeof word);
    word = swap(word);
    std::memcpy(at, &word, sizeof word);
  }
}

void check_rank(size_t rank) {
  if (rank > kMaxRank) throw Error(fmt::format("its shape is past the limit of {} axes", kMaxRank));
}

class PieceCutter {
 public:
  PieceCutter(const Array& array, const PieceHandler& handle)
      : array_(array),
        handle_(handle),
        size_(info(array.dtype).size),
        most_((array.is_big_endian || array.blob.deflated_size ? kCopiedPieceBytes : kMappedPieceBytes) /
              size_) {}

  void cut_dense(BlobReader& reader) {
    for (const int64_t count = element_count(array_.shape); first_ < count;) {
      const std::array shape = {std::min(most_, count - first_)};
      give({reader.take(shape[0] * size_).data(), array_.dtype, shape});
    }
  }

  // A piece is as many whole rows of `axis` as fit, or part of one row.
  void cut_strided(const char* data, size_t axis) {
    Shape shape(array_.shape.begin() + static_cast<ptrdiff_t>(axis), array_.shape.end());
    const std::span strides = std::span(array_.strides).subspan(axis);
    const int64_t extent = shape[0];
    const int64_t rows = most_ / element_count(std::span(shape).subspan(1));
    for (int64_t row = 0; row < extent; row += std::max<int64_t>(rows, 1)) {
      if (rows == 0) {
        cut_strided(data + row * strides[0], axis + 1);
      } else {
        shape[0] = std::min(rows, extent - row);
        give({data + row * strides[0], array_.dtype, shape, strides});
      }
    }
  }

 private:
  void give(const TensorView& piece) {
    if (array_.is_big_endian) {
      const std::string_view dense = tf::dense_bytes(piece, scratch_);
      if (dense.data() != scratch_.data()) scratch_ = dense;
      swap_bytes(scratch_, array_.dtype);
      hand_over(scratch_, array_.dtype, first_, handle_);
    } else {
      handle_(piece, first_);
    }
    first_ += element_count(piece.shape);
  }

  const Array& array_;
  const PieceHandler& handle_;
  int64_t size_;
  int64_t most_;  // elements of a piece
  int64_t first_ = 0;
  std::string scratch_;
};

}  // namespace

void add_axis(Shape& shape, int64_t extent) {
  check_rank(shape.size() + 1);
  shape.push_back(extent);
}

int64_t checked_count(const Shape& shape) {
  check_rank(shape.size());
  int64_t bound = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bound, std::max<int64_t>(extent, 1), &bound) ||
        bound > kMaxElements) {
      throw Error(fmt::format("its shape [{}] {}", fmt::join(shape, ", "),
                              extent < 0 ? "is negative or overflows" : "overflows"));
    }
  }
  return element_count(shape);
}

uint64_t span_of(const Array& array) {
  const int64_t count = checked_count(array.shape);
  int64_t span = info(array.dtype).size;
  if (count == 0 || array.strides.empty()) return count * span;
  for (size_t axis = 0; axis < array.shape.size(); ++axis) {
    int64_t reach = 0;
    if (array.strides[axis] < 0 ||
        __builtin_mul_overflow(array.shape[axis] - 1, array.strides[axis], &reach) ||
        __builtin_add_overflow(span, reach, &span)) {
      throw Error("its strides are negative or overflow");
    }
  }
  return span;
}

void read_array(const Array& array, const PieceHandler& handle) {
  if (element_count(array.shape) == 0) return;
  BlobReader reader(array.blob);
  reader.skip(array.start);
  PieceCutter cutter(array, handle);
  if (is_dense({nullptr, array.dtype, array.shape, array.strides})) {
    cutter.cut_dense(reader);
  } else {
    cutter.cut_strided(reader.take_any_amount(span_of(array)).data(), 0);
  }
  reader.finish();
}

int64_t hand_over(std::string_view bytes, DType dtype, int64_t first, const PieceHandler& handle) {
  const std::array<int64_t, 1> shape = {std::ssize(bytes) / info(dtype).size};
  if (shape[0] > 0) handle({bytes.data(), dtype, shape}, first);
  return shape[0];
}

void swap_bytes(std::string& elements, DType dtype) {
  const int size = info(info(dtype).part).size;
  if (size == 2) swap_words<uint16_t>(elements, [](uint16_t word) { return __builtin_bswap16(word); });
  if (size == 4) swap_words<uint32_t>(elements, [](uint32_t word) { return __builtin_bswap32(word); });
  if (size == 8) swap_words<uint64_t>(elements, [](uint64_t word) { return __builtin_bswap64(word); });
}

}  // namespace whynan::weights
