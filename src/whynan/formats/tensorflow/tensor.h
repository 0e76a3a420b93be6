#pragma once

#include <string>
#include <vector>

#include "whynan/tensor/tensor_view.h"

namespace whynan::tf {

// TensorFlow's number for a type.
using DataType = int32_t;
inline constexpr DataType kString = 7;

bool has_data_type(DType dtype);
// Throws std::invalid_argument for a type that TensorFlow lacks.
DataType data_type_of(DType dtype);
// kUnknown for strings, resources, variants and 4-bit types. A reference type gives the type it refers to.
DType dtype_of(DataType type);

// A tensor as TensorFlow knows it: of numbers, of strings, or uninitialised. Its numbers are owned or
// borrowed.
struct Tensor {
  DataType type = 0;
  Shape shape;
  Shape strides;  // as in TensorView
  bool initialized = true;
  const void* borrowed = nullptr;
  std::string owned;
  std::vector<std::string> strings;

  static Tensor borrow(const TensorView& view);
  static Tensor copy(const TensorView& view);
  static Tensor of_strings(Shape shape, std::vector<std::string> strings);
  static Tensor uninitialized(DataType type, Shape shape) { return {type, std::move(shape), {}, false}; }

  [[nodiscard]] bool has_numbers() const { return initialized && dtype_of(type) != DType::kUnknown; }
  [[nodiscard]] TensorView view() const {
    return {borrowed != nullptr ? borrowed : owned.data(), dtype_of(type), shape, strides};
  }
};

// The numbers in row-major order: in place if they lie so, or else gathered into `scratch`.
std::string_view dense_bytes(const TensorView& view, std::string& scratch);

// A TensorProto is `head` followed by `content`, so that a large tensor need not be copied.
struct EncodedTensor {
  std::string head;
  std::string_view content;

  [[nodiscard]] size_t size() const { return head.size() + content.size(); }
  [[nodiscard]] std::string joined() const { return std::string(head).append(content); }
  // Makes this the last field of a message that starts with `before`.
  void nest(std::string before, uint32_t field);
};
EncodedTensor encode(const Tensor& tensor, std::string& scratch);

// Reuses the memory of `tensor`, which may then borrow from `proto`. Throws Error for an absurd shape, or
// content of the wrong length.
void decode(std::string_view proto, Tensor& tensor);

}  // namespace whynan::tf
