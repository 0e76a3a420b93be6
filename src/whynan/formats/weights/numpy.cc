#include <fmt/core.h>

#include <charconv>

#include "whynan/formats/weights/parsers.h"

namespace whynan::weights {
namespace {

constexpr uint32_t kMaxNpyHeaderBytes = 1U << 20U;

std::string_view without(std::string_view text, std::string_view leading) {
  return text.substr(std::min(text.find_first_not_of(leading), text.size()));
}

// The header is a Python dict with three keys. This gives all that follows one of them.
std::string_view value_of(std::string_view header, std::string_view key) {
  for (const char quote : {'\'', '"'}) {
    const size_t at = header.rfind(fmt::format("{0}{1}{0}", quote, key));
    if (at != std::string_view::npos) return without(header.substr(at + key.size() + 2), ": \t\n");
  }
  throw Error(fmt::format("its .npy header has no {}", key));
}

Shape shape_of(std::string_view text) {
  if (!text.starts_with('(')) throw Error("its shape is no tuple");
  Shape shape;
  // Python 2 wrote an L after long integers.
  for (text = without(text.substr(1), " "); !text.starts_with(')'); text = without(text, "L, ")) {
    add_axis(shape, 0);
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), shape.back());
    if (error != std::errc()) throw Error("its shape overflows, or is no tuple of integers");
    text.remove_prefix(end - text.data());
  }
  checked_count(shape);
  return shape;
}

void add_npy(std::string_view key, const Blob& blob, Listing& out) {
  BlobReader reader(blob);
  const std::string magic(reader.take(8));
  if (!magic.starts_with("\x93NUMPY")) throw Error("not a .npy file: it lacks NumPy's magic bytes");
  const int version = static_cast<uint8_t>(magic[6]);
  if (version < 1 || version > 3) throw Error(fmt::format("unknown .npy version {}", version));
  const uint32_t size =
      version == 1 ? Cursor(reader.take(2)).number<uint16_t>() : Cursor(reader.take(4)).number<uint32_t>();
  if (size > kMaxNpyHeaderBytes)
    throw Error(fmt::format("its header of {} bytes is past the limit of {}", size, kMaxNpyHeaderBytes));
  const std::string_view header = reader.take(size);

  const std::string_view descr = value_of(header, "descr");
  if (descr.starts_with('[')) return out.skip(key, "an array of records is not read");
  const std::string_view quoted = without(descr, "'\"");
  const std::string_view code = quoted.substr(0, quoted.find_first_of("'\""));
  const NumpyType type = numpy_type(code);
  if (type.holds_no_numbers) return;
  if (type.is_opaque) return out.skip(key, "an array of Python objects is never unpickled");
  if (type.dtype == DType::kUnknown) return out.fail_type(key, code);

  Array array{blob, (version == 1 ? 10U : 12U) + size, type.dtype, shape_of(value_of(header, "shape"))};
  array.is_big_endian = type.is_big_endian;
  if (value_of(header, "fortran_order").starts_with("True"))
    array.strides = fortran_strides(array.shape, array.dtype);
  out.add(key, std::move(array));
}

}  // namespace

NumpyType numpy_type(std::string_view code) {
  using enum DType;
  // Of ml_dtypes' types, only bfloat16 and float8_e5m2 leave a code of their own.
  constexpr std::array<std::pair<std::string_view, DType>, 16> kCodes = {{
      {"f8", kFloat64},
      {"f4", kFloat32},
      {"f2", kFloat16},
      {"V2", kBFloat16},
      {"f1", kFloat8E5M2},
      {"c8", kComplex64},
      {"c16", kComplex128},
      {"b1", kBool},
      {"i1", kInt8},
      {"i2", kInt16},
      {"i4", kInt32},
      {"i8", kInt64},
      {"u1", kUInt8},
      {"u2", kUInt16},
      {"u4", kUInt32},
      {"u8", kUInt64},
  }};
  if (code.starts_with("|V")) return {};  // NumPy's own raw bytes, which have no byte order
  const std::string_view kind = without(code, "<>|=");
  NumpyType type{.is_big_endian = code.starts_with('>'),
                 .holds_no_numbers = kind.find_first_of("SUMm") == 0,
                 .is_opaque = kind.starts_with('O')};
  for (const auto& [known, dtype] : kCodes) {
    if (kind == known) type.dtype = dtype;
  }
  return type;
}

Shape fortran_strides(const Shape& shape, DType dtype) {
  Shape strides;
  int64_t stride = info(dtype).size;
  for (const int64_t extent : shape) {
    strides.push_back(stride);
    stride *= extent;
  }
  return strides;
}

void list_npy(Listing& out) { add_npy("", out.blob_of(out.bytes()), out); }

void list_npz(const ZipEntries& entries, Listing& out) {
  bool has_arrays = entries.empty();
  for (const ZipEntry& entry : entries) {
    if (!is_npy_member(entry)) continue;
    has_arrays = true;
    const std::string key = entry.name.substr(0, entry.name.rfind('.'));
    out.naming(key, [&] { add_npy(key, entry.blob, out); });
  }
  if (!has_arrays) throw Error("a zip archive with neither PyTorch's data.pkl nor .npy arrays");
}

}  // namespace whynan::weights
