#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace whynan::tables {

// Values in Arrow's memory layout, which pyarrow takes as they are. A batch of rows is a column of structs.
struct Column {
  enum class Type : uint8_t { kBool, kInteger, kReal, kText, kList, kStruct };

  std::string name;
  Type type = Type::kStruct;
  int64_t length = 0;
  std::string validity;             // a bit for each value, clear for null
  std::vector<int32_t> offsets{0};  // where each text starts in `values`, or each list in the only child
  std::string values;
  std::vector<Column> children;

  // Keeps the names and types.
  void clear();
  [[nodiscard]] size_t bytes() const;
};

// Appends one struct to a column. The first row gives the fields their names and types, so that a table is
// defined in one place: every row has to add the same fields in the same order.
class Row {
 public:
  explicit Row(Column& structs);

  // A value that is not `known` is null.
  void add(std::string_view name, bool value, bool known = true);
  void add(std::string_view name, int64_t value, bool known = true);
  void add(std::string_view name, double value, bool known = true);
  // Empty text is null, and bytes that are not UTF-8 become U+FFFD.
  void add(std::string_view name, std::string_view text);

  // Spark has no unsigned types, so the highest bit of a 64-bit number becomes its sign.
  template <std::unsigned_integral T>
  void add(std::string_view name, T value, bool known = true) {
    add(name, static_cast<int64_t>(value), known);
  }
  template <class T>
  void add(std::string_view name, const std::optional<T>& value) {
    add(name, value.value_or(T{}), value.has_value());
  }

  // Null without `numbers`.
  void add_list(std::string_view name, const std::vector<int64_t>* numbers);
  template <class Item>
  void add_list(std::string_view name, const std::vector<Item>& items, void (*fill)(Row, const Item&));

 private:
  Column& next_field(std::string_view name, Column::Type type, bool known);

  Column& structs_;
  size_t fields_ = 0;
};

// A column that has the fields which `fill` adds, and no rows.
template <class Item>
Column empty_column(void (*fill)(Row, const Item&)) {
  Column structs{"element"};
  fill(Row(structs), Item{});
  structs.clear();
  return structs;
}

template <class Item>
void Row::add_list(std::string_view name, const std::vector<Item>& items, void (*fill)(Row, const Item&)) {
  Column& list = next_field(name, Column::Type::kList, true);
  if (list.children.empty()) list.children.push_back(empty_column(fill));
  for (const Item& item : items) fill(Row(list.children[0]), item);
  list.offsets.push_back(static_cast<int32_t>(list.children[0].length));
}

}  // namespace whynan::tables
