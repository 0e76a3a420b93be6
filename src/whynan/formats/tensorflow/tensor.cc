#include "whynan/formats/tensorflow/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "whynan/formats/tensorflow/padding.h"
#include "whynan/formats/tensorflow/wire.h"
#include "whynan/tensor/walk.h"

namespace whynan::tf {
namespace {

using wire::bytes;
using wire::varint;

// By DataType. The quantised types, 11 to 13, 15 and 16, read as the integers that they are stored in.
constexpr std::array kDTypes = {
    DType::kUnknown,       DType::kFloat32,      DType::kFloat64,        DType::kInt32,
    DType::kUInt8,         DType::kInt16,        DType::kInt8,           DType::kUnknown,
    DType::kComplex64,     DType::kInt64,        DType::kBool,           DType::kInt8,
    DType::kUInt8,         DType::kInt32,        DType::kBFloat16,       DType::kInt16,
    DType::kUInt16,        DType::kUInt16,       DType::kComplex128,     DType::kFloat16,
    DType::kUnknown,       DType::kUnknown,      DType::kUInt32,         DType::kUInt64,
    DType::kFloat8E5M2,    DType::kFloat8E4M3FN, DType::kFloat8E4M3FNUZ, DType::kFloat8E4M3B11FNUZ,
    DType::kFloat8E5M2FNUZ};
constexpr DataType kUInt16 = 17;
constexpr DataType kReference = 100;

constexpr size_t kMaxRank = 254;  // TensorFlow's own limit
constexpr int64_t kMaxElements = int64_t{1} << 48U;
constexpr size_t kMaxReusedBytes = 4096;

void decode_shape(std::string_view proto, Shape& shape) {
  wire::read(proto, [&](uint32_t label, wire::Reader& in) {
    if (label != bytes(2)) return;
    if (shape.size() == kMaxRank) throw Error(fmt::format("a tensor has more than {} axes", kMaxRank));
    int64_t& extent = shape.emplace_back();
    wire::read(wire::view(in), [&](uint32_t inner, wire::Reader& axis) {
      if (inner == varint(1)) extent = axis.get_int64();
    });
  });
}

int64_t checked_count(const Shape& shape) {
  int64_t bound = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bound, std::max<int64_t>(extent, 1), &bound) ||
        bound > kMaxElements) {
      throw Error(fmt::format("a tensor has the absurd shape [{}]", fmt::join(shape, ", ")));
    }
  }
  return element_count(shape);
}

// Appends the values of one of TensorProto's typed lists, as elements of `size` bytes.
void append_listed(wire::Reader& in, size_t size, std::string& values) {
  const auto append = [&](auto value, size_t length) {
    values.append(reinterpret_cast<const char*>(&value), std::min(length, sizeof value));
  };
  const uint32_t field = in.tag();
  const bool holds_bytes = field == 5 || field == 6 || field == 9 || field == 12 || field == 18;
  switch (in.wire_type()) {
    case wire::Type::fixed32:
      return append(in.get_fixed32(), 4);
    case wire::Type::fixed64:
      return append(in.get_fixed64(), 8);
    case wire::Type::varint:
      return append(in.get_uint64(), size);
    default:
      if (holds_bytes) return void(values += wire::view(in));
      for (const uint64_t value : in.get_packed_uint64()) append(value, size);
  }
}

[[noreturn]] void wrong_length(const Tensor& tensor, size_t found, std::string_view unit) {
  throw Error(fmt::format("a tensor of type {} and shape [{}] has the wrong length: {} {}",
                          tensor.type == kString ? "string" : info(dtype_of(tensor.type)).name,
                          fmt::join(tensor.shape, ", "), found, unit));
}

void check_padding(int64_t size) {
  if (size > kMaxPaddedBytes) throw Error("a tensor repeats its last value to more than 256 MB");
}

void complete_strings(Tensor& tensor, int64_t count) {
  std::vector<std::string>& strings = tensor.strings;
  if (std::ssize(strings) > count) wrong_length(tensor, strings.size(), "strings");
  if (strings.empty() || std::ssize(strings) == count) return;
  check_padding(std::min(count, kMaxPaddedBytes) *
                static_cast<int64_t>(sizeof(std::string) + strings.back().size()));
  strings.resize(count, std::string(strings.back()));
}

void complete_numbers(Tensor& tensor, int64_t count, int64_t size) {
  std::string& values = tensor.owned;
  const int64_t length = std::ssize(values);
  if (length % size != 0 || length > count * size) wrong_length(tensor, values.size(), "bytes");
  if (length == 0 || length == count * size) return;
  if (length == size) return tensor.strides.assign(tensor.shape.size(), 0);
  check_padding(count * size);
  values.reserve(count * size);
  // The run of repeats doubles each time.
  while (std::ssize(values) < count * size)
    values.append(values, length - size, count * size - std::ssize(values));
}

}  // namespace

bool has_data_type(DType dtype) {
  return dtype != DType::kUnknown && std::find(kDTypes.begin(), kDTypes.end(), dtype) != kDTypes.end();
}

DataType data_type_of(DType dtype) {
  if (!has_data_type(dtype))
    throw std::invalid_argument(fmt::format("TensorFlow has no type {}", info(dtype).name));
  if (dtype == DType::kUInt16) return kUInt16;
  return static_cast<DataType>(std::find(kDTypes.begin(), kDTypes.end(), dtype) - kDTypes.begin());
}

DType dtype_of(DataType type) {
  const auto index = static_cast<size_t>(type > kReference ? type - kReference : type);
  return index < kDTypes.size() ? kDTypes[index] : DType::kUnknown;
}

Tensor Tensor::borrow(const TensorView& view) {
  if (view.device != Device::kCpu) throw std::invalid_argument("the tensor is not in CPU memory");
  return {.type = data_type_of(view.dtype),
          .shape = {view.shape.begin(), view.shape.end()},
          .strides = {view.strides.begin(), view.strides.end()},
          .borrowed = view.data};
}

Tensor Tensor::copy(const TensorView& view) {
  Tensor tensor = borrow(view);
  const std::string_view values = dense_bytes(view, tensor.owned);
  if (tensor.owned.empty()) tensor.owned = values;
  tensor.borrowed = nullptr;
  tensor.strides.clear();
  return tensor;
}

Tensor Tensor::of_strings(Shape shape, std::vector<std::string> strings) {
  if (element_count(shape) != std::ssize(strings))
    throw std::invalid_argument("the strings do not fill the shape");
  return {.type = kString, .shape = std::move(shape), .strings = std::move(strings)};
}

std::string_view dense_bytes(const TensorView& view, std::string& scratch) {
  const auto size = static_cast<size_t>(info(view.dtype).size);
  const size_t length = size * static_cast<size_t>(element_count(view.shape));
  const char* data = static_cast<const char*>(view.data);
  if (length == 0 || is_dense(view)) return {data, length};
  scratch.resize(length);
  walk(view, view.shape, [&](size_t position, int64_t offset) {
    std::memcpy(scratch.data() + position * size, data + offset, size);
    return true;
  });
  return scratch;
}

void EncodedTensor::nest(std::string before, uint32_t field) {
  head = std::move(before.append(wire::field_header(field, size())).append(head));
}

EncodedTensor encode(const Tensor& tensor, std::string& scratch) {
  EncodedTensor encoded;
  if (tensor.type == 0) return encoded;
  wire::Writer out(encoded.head);
  out.add_int32(1, tensor.type);
  wire::put_message(out, 2, [&](wire::Writer& shape) {
    for (const int64_t extent : tensor.shape) {
      wire::put_message(shape, 2, [&](wire::Writer& axis) { wire::put_int(axis, 1, extent); });
    }
  });
  for (const std::string& text : tensor.strings) out.add_bytes(8, text);
  if (!tensor.has_numbers()) return encoded;
  if (element_count(tensor.shape) > INT32_MAX / info(dtype_of(tensor.type)).size) {
    throw Error("a tensor of 2 GB or more does not fit a protobuf message");
  }
  encoded.content = dense_bytes(tensor.view(), scratch);
  if (!encoded.content.empty()) encoded.head += wire::field_header(4, encoded.content.size());
  return encoded;
}

void decode(std::string_view proto, Tensor& tensor) {
  tensor.type = 0;
  tensor.shape.clear();
  tensor.strides.clear();
  tensor.owned.clear();
  tensor.strings.clear();
  if (tensor.owned.capacity() > kMaxReusedBytes) tensor.owned.shrink_to_fit();
  if (tensor.strings.capacity() * sizeof(std::string) > kMaxReusedBytes) tensor.strings.shrink_to_fit();
  std::string_view content;
  bool has_lists = false;
  wire::read(proto, [&](uint32_t label, wire::Reader& in) {
    switch (label) {
      case varint(1):
        return void(tensor.type = in.get_int32());
      case bytes(2):
        return decode_shape(wire::view(in), tensor.shape);
      case bytes(4):
        return void(content = wire::view(in));
      case bytes(8):
        return void(tensor.strings.emplace_back(wire::view(in)));
      default:
        has_lists = has_lists || in.tag() > 4;
    }
  });
  const int64_t count = checked_count(tensor.shape);
  const int64_t size = info(dtype_of(tensor.type)).size;
  tensor.borrowed = nullptr;
  if (tensor.type != kString) tensor.strings.clear();  // or they would pass for its values
  if (dtype_of(tensor.type) == DType::kUnknown) {
    if (tensor.type == kString) complete_strings(tensor, count);
  } else if (!content.empty()) {
    if (std::ssize(content) != count * size) wrong_length(tensor, content.size(), "bytes");
    tensor.borrowed = content.data();
  } else if (has_lists) {
    wire::read(proto, [&](uint32_t, wire::Reader& in) {
      const uint32_t field = in.tag();
      if (field > 4 && field <= 18 && field != 8 && field != 14 && field != 15)
        append_listed(in, size, tensor.owned);
    });
    complete_numbers(tensor, count, size);
  }
  const bool is_opaque = tensor.type != kString && dtype_of(tensor.type) == DType::kUnknown;
  tensor.initialized = count == 0 || tensor.borrowed != nullptr || !tensor.owned.empty() ||
                       !tensor.strings.empty() || (is_opaque && (has_lists || !content.empty()));
  // A graph's constant of zeros is stored with no values too. Either way, `view` must be safe to read.
  if (!tensor.initialized && size > 0) {
    tensor.owned.assign(size, '\0');
    tensor.strides.assign(tensor.shape.size(), 0);
  }
}

}  // namespace whynan::tf
