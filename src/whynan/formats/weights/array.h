#pragma once

#include "whynan/formats/weights/blob.h"
#include "whynan/formats/weights/weights.h"

namespace whynan::weights {

inline constexpr size_t kMaxRank = 64;

// Elements in a blob.
struct Array {
  Blob blob;
  uint64_t start = 0;  // of the first element in the blob
  DType dtype = DType::kUnknown;
  Shape shape;
  Shape strides;  // in bytes, none negative; empty for dense row-major data
  bool is_big_endian = false;
};

// The number of elements. Throws Error for a shape that is negative or overflows.
int64_t checked_count(const Shape& shape);
// Throws Error at the first axis too many, so that a long list of them takes no memory.
void add_axis(Shape& shape, int64_t extent);
// The bytes from the first element to the end of the last. Throws Error likewise.
uint64_t span_of(const Array& array);

// Hands over the elements in pieces, in place unless they are compressed or big-endian.
void read_array(const Array& array, const PieceHandler& handle);

// Hands over `bytes` as one flat piece, and returns the number of its elements.
int64_t hand_over(std::string_view bytes, DType dtype, int64_t first, const PieceHandler& handle);
void swap_bytes(std::string& elements, DType dtype);

}  // namespace whynan::weights
