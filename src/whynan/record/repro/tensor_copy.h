#pragma once

#include <filesystem>
#include <string>

#include "whynan/tensor/tensor_view.h"

namespace whynan {

// A dense, row-major copy of a tensor.
struct TensorCopy {
  std::string name;  // a Python identifier
  DType dtype = DType::kUnknown;
  Shape shape;
  std::string bytes;

  // Reuses the memory that it has. A view with no data gives zeros.
  void copy(const TensorView& view);
};

int64_t dense_bytes(const TensorView& view);
int64_t bytes_of(std::span<const TensorCopy> tensor_copies);

// Where safetensors has no name for a type, a complex one is stored as pairs and any other as bytes.
DType stored_dtype(DType dtype);
std::string_view safetensors_name(DType stored);

// Throws WriteError.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorCopy> tensor_copies);

}  // namespace whynan
