#include "whynan/tables/column.h"

#include <algorithm>

#include "whynan/formats/export/valid_text.h"

namespace whynan::tables {
namespace {

void append_bit(std::string& bits, int64_t index, bool value) {
  if (index % 8 == 0) bits.push_back(0);
  bits.back() = static_cast<char>(bits.back() | static_cast<int>(value) << index % 8);
}

template <class Number>
void append_number(Column& column, Number value) {
  column.values.append(reinterpret_cast<const char*>(&value), sizeof value);
}

Column& begin_value(Column& column, bool known) {
  append_bit(column.validity, column.length++, known);
  return column;
}

bool is_ascii(std::string_view text) {
  return std::all_of(text.begin(), text.end(), [](unsigned char byte) { return byte < 0x80; });
}

}  // namespace

void Column::clear() {
  length = 0;
  validity.clear();
  offsets.resize(1);
  values.clear();
  for (Column& child : children) child.clear();
}

size_t Column::bytes() const {
  size_t total = validity.size() + offsets.size() * sizeof(int32_t) + values.size();
  for (const Column& child : children) total += child.bytes();
  return total;
}

Row::Row(Column& structs) : structs_(begin_value(structs, true)) {}

Column& Row::next_field(std::string_view name, Column::Type type, bool known) {
  if (fields_ == structs_.children.size()) structs_.children.push_back({std::string(name), type});
  return begin_value(structs_.children[fields_++], known);
}

void Row::add(std::string_view name, bool value, bool known) {
  Column& column = next_field(name, Column::Type::kBool, known);
  append_bit(column.values, column.length - 1, value);
}

void Row::add(std::string_view name, int64_t value, bool known) {
  append_number(next_field(name, Column::Type::kInteger, known), value);
}

void Row::add(std::string_view name, double value, bool known) {
  append_number(next_field(name, Column::Type::kReal, known), value);
}

void Row::add(std::string_view name, std::string_view text) {
  Column& column = next_field(name, Column::Type::kText, !text.empty());
  if (is_ascii(text)) {
    column.values += text;
  } else {
    column.values += valid_text(std::string(text));
  }
  column.offsets.push_back(static_cast<int32_t>(column.values.size()));
}

void Row::add_list(std::string_view name, const std::vector<int64_t>* numbers) {
  Column& list = next_field(name, Column::Type::kList, numbers != nullptr);
  if (list.children.empty()) list.children.push_back({"element", Column::Type::kInteger});
  if (numbers != nullptr) {
    for (const int64_t number : *numbers) append_number(begin_value(list.children[0], true), number);
  }
  list.offsets.push_back(static_cast<int32_t>(list.children[0].length));
}

}  // namespace whynan::tables
