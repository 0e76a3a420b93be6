#include "whynan/inspect/array_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "whynan/blame/phrases.h"
#include "whynan/lineage/elements.h"

namespace whynan::inspect {
namespace {

constexpr int64_t kMaxElements = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr size_t kLineWidth = 100;
constexpr size_t kWidestCell = 24;
constexpr size_t kLongestString = 200;
constexpr int kMaxBadListed = 8;

template <class T>
T load(const char* element) {
  T value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

// A string may be any bytes, such as an image's.
std::string quoted_bytes(std::string_view bytes, size_t most) {
  std::string text = "\"";
  for (const char letter : bytes.substr(0, most)) {
    if (letter == '"' || letter == '\\') text += '\\';
    const auto byte = static_cast<unsigned char>(letter);
    text += byte < 0x20 || byte > 0x7E ? fmt::format("\\x{:02x}", byte) : std::string(1, letter);
  }
  return text + (bytes.size() > most ? "\"..." : "\"");
}

// With enough digits to tell it from its neighbours in its type.
std::string float_text(DType dtype, const char* element) {
  const double value = load_element(dtype, element);
  if (!std::isfinite(value)) return number(value);
  if (dtype == DType::kFloat64) return fmt::format("{}", value);
  return dtype == DType::kFloat32 ? fmt::format("{}", load<float>(element)) : fmt::format("{:.5g}", value);
}

std::string number_text(DType dtype, const char* element) {
  const DTypeInfo& type = info(dtype);
  if (type.kind == DTypeKind::kFloat) return float_text(dtype, element);
  if (type.kind == DTypeKind::kBool) return *element != 0 ? "true" : "false";
  if (type.kind == DTypeKind::kComplex) {
    const std::string imaginary = float_text(type.part, element + type.size / 2);
    const bool has_sign = imaginary[0] == '-' || imaginary[0] == '+';
    return fmt::format("{}{}{}j", float_text(type.part, element), has_sign ? "" : "+", imaginary);
  }
  if (dtype == DType::kUInt64) return std::to_string(load<uint64_t>(element));
  return std::to_string(dtype == DType::kInt64 ? load<int64_t>(element)
                                               : static_cast<int64_t>(load_element(dtype, element)));
}

class ArrayPrinter {
 public:
  ArrayPrinter(Page& page, const Slice& slice, bool whole)
      : page_(page),
        slice_(slice),
        whole_(whole),
        abridges_(!whole && element_count(slice.shape) > kMaxElements) {}

  void print() {
    // A first, silent round finds the width of the cells.
    for (const bool is_silent : {true, false}) {
      is_silent_ = is_silent;
      shown_ = 0;
      column_ = 0;
      add_axis(0, slice_.data);
    }
    page_.end_line();
    if (abridges_) page_.line("abridged: give a slice, or --all");
  }

 private:
  void add(std::string_view text, bool alarming = false) {
    column_ += text.size();
    if (!is_silent_) page_.add(text, alarming);
  }

  void new_line(size_t indent) {
    if (!is_silent_) page_.end_line();
    column_ = 0;
    add(std::string(indent, ' '));
  }

  void add_element(const char* element) {
    const bool is_bad = is_inexact(slice_.dtype) && !std::isfinite(load_element(slice_.dtype, element));
    std::string text = slice_.dtype != DType::kUnknown
                           ? number_text(slice_.dtype, element)
                           : quoted_bytes(*reinterpret_cast<const std::string*>(element),
                                          whole_ ? std::string::npos : kLongestString);
    if (is_bad) text = fmt::format("*{}*", text);
    width_ = std::max(width_, std::min(text.size(), kWidestCell));
    add(fmt::format("{:>{}}", text, width_), is_bad);
    ++shown_;
  }

  void separate(size_t axis) {
    add(",");
    const size_t axes_inside = slice_.shape.size() - axis - 1;
    if (axes_inside == 0 && column_ + width_ + 2 <= kLineWidth) return add(" ");
    if (axes_inside > 1) new_line(0);
    new_line(axis + 1);
  }

  void add_axis(size_t axis, const char* start) {
    if (axis == slice_.shape.size()) return add_element(start);
    const int64_t extent = slice_.shape[axis];
    add("[");
    for (int64_t index = 0; index < extent; ++index) {
      if (index > 0) separate(axis);
      // Even the edges of a tensor of high rank are too many.
      const bool is_full = abridges_ && shown_ >= kMaxElements;
      if (is_full || (abridges_ && index == kEdgeItems && extent > 2 * kEdgeItems)) {
        add("...");
        index = is_full ? extent : extent - kEdgeItems - 1;
      } else {
        add_axis(axis + 1, start + index * slice_.strides[axis]);
      }
    }
    add("]");
  }

  Page& page_;
  const Slice& slice_;
  bool whole_;
  bool abridges_;
  bool is_silent_ = true;
  int64_t shown_ = 0;
  size_t column_ = 0;
  size_t width_ = 0;
};

}  // namespace

void print_array(Page& page, const Slice& slice, bool whole) {
  if (element_count(slice.shape) == 0) return page.line("[]");
  ArrayPrinter(page, slice, whole).print();
}

std::string bad_elements_text(const Slice& slice) {
  std::string text;
  int listed = 0;
  walk(slice.view(), slice.shape, [&](size_t position, int64_t offset) {
    if (std::isfinite(load_at(slice.view(), offset))) return true;
    if (listed++ > 0) text += ", ";
    text += listed > kMaxBadListed
                ? "..."
                : fmt::format("{} {}", subscript(slice.index_in_whole(index_of(position, slice.shape))),
                              number_text(slice.dtype, slice.data + offset));
    return listed <= kMaxBadListed;
  });
  return text;
}

}  // namespace whynan::inspect
