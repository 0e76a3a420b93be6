#include "whynan/record/repro/tensor_copy.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "whynan/base/file.h"
#include "whynan/tensor/walk.h"

namespace whynan {

int64_t dense_bytes(const TensorView& view) { return element_count(view.shape) * info(view.dtype).size; }

int64_t bytes_of(std::span<const TensorCopy> tensor_copies) {
  int64_t bytes = 0;
  for (const TensorCopy& tensor_copy : tensor_copies) bytes += std::ssize(tensor_copy.bytes);
  return bytes;
}

void TensorCopy::copy(const TensorView& view) {
  dtype = view.dtype;
  shape.assign(view.shape.begin(), view.shape.end());
  const auto size = static_cast<size_t>(dense_bytes(view));
  const auto* data = static_cast<const char*>(view.data);
  if (bytes.capacity() > 2 * size + 4096) std::string().swap(bytes);
  if (data == nullptr || size == 0) {
    bytes.assign(size, '\0');
    return;
  }
  // The last axes, as far as they are dense, are copied in one piece.
  size_t rank = view.strides.empty() ? 0 : shape.size();
  size_t piece = view.strides.empty() ? size : static_cast<size_t>(info(dtype).size);
  while (rank > 0 && view.strides[rank - 1] == static_cast<int64_t>(piece))
    piece *= static_cast<size_t>(shape[--rank]);
  if (rank == 0) {
    bytes.assign(data, size);
    return;
  }
  bytes.resize(size);
  const TensorView pieces{data, dtype, view.shape.first(rank), view.strides.first(rank)};
  walk(pieces, pieces.shape, [&](size_t position, int64_t offset) {
    std::memcpy(bytes.data() + position * piece, data + offset, piece);
    return true;
  });
}

std::string_view safetensors_name(DType stored) {
  using enum DType;
  static constexpr std::pair<DType, std::string_view> kNames[] = {{kFloat64, "F64"},
                                                                  {kFloat32, "F32"},
                                                                  {kFloat16, "F16"},
                                                                  {kBFloat16, "BF16"},
                                                                  {kFloat8E4M3FN, "F8_E4M3"},
                                                                  {kFloat8E5M2, "F8_E5M2"},
                                                                  {kFloat8E8M0FNU, "F8_E8M0"},
                                                                  {kFloat8E4M3FNUZ, "F8_E4M3FNUZ"},
                                                                  {kFloat8E5M2FNUZ, "F8_E5M2FNUZ"},
                                                                  {kComplex64, "C64"},
                                                                  {kInt8, "I8"},
                                                                  {kInt16, "I16"},
                                                                  {kInt32, "I32"},
                                                                  {kInt64, "I64"},
                                                                  {kUInt8, "U8"},
                                                                  {kUInt16, "U16"},
                                                                  {kUInt32, "U32"},
                                                                  {kUInt64, "U64"},
                                                                  {kBool, "BOOL"}};
  for (const auto& [dtype, name] : kNames) {
    if (dtype == stored) return name;
  }
  return "";
}

DType stored_dtype(DType dtype) {
  if (!safetensors_name(dtype).empty()) return dtype;
  return info(dtype).kind == DTypeKind::kComplex ? info(dtype).part : DType::kUInt8;
}

void write_safetensors(const std::filesystem::path& path, std::span<const TensorCopy> tensor_copies) {
  std::vector<std::string> entries;
  size_t offset = 0;
  for (const TensorCopy& tensor_copy : tensor_copies) {
    const DType stored = stored_dtype(tensor_copy.dtype);
    Shape shape = tensor_copy.shape;
    if (info(stored).size < info(tensor_copy.dtype).size) shape.push_back(2);
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  tensor_copy.name, safetensors_name(stored), fmt::join(shape, ","), offset,
                                  offset + tensor_copy.bytes.size()));
    offset += tensor_copy.bytes.size();
  }
  std::string header = fmt::format("{{{}}}", fmt::join(entries, ","));
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  append_or_throw(path, {{reinterpret_cast<const char*>(&length), sizeof length}, header});
  for (const TensorCopy& tensor_copy : tensor_copies) append_or_throw(path, {tensor_copy.bytes});
}

}  // namespace whynan
