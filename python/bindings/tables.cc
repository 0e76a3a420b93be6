#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "whynan/base/escape_controls.h"
#include "whynan/report/terminal.h"
#include "whynan/tables/export_tables.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
namespace fs = std::filesystem;
using tables::Column;

template <class Items>
nb::bytes copy_of(const Items& items) {
  return nb::bytes(items.data(), items.size() * sizeof(items[0]));
}

// As `_Column` in _parquet.py: the name, Arrow's name of the type, the length, its buffers and its children.
nb::tuple column_tuple(const Column& column) {
  nb::list children;
  for (const Column& child : column.children) children.append(column_tuple(child));
  const auto tuple = [&](const char* type, const auto&... buffers) {
    return nb::make_tuple(column.name.c_str(), type, column.length,
                          nb::make_tuple(copy_of(column.validity), copy_of(buffers)...), children);
  };
  switch (column.type) {
    case Column::Type::kBool:
      return tuple("bool", column.values);
    case Column::Type::kInteger:
      return tuple("int64", column.values);
    case Column::Type::kReal:
      return tuple("float64", column.values);
    case Column::Type::kText:
      return tuple("string", column.offsets, column.values);
    case Column::Type::kList:
      return tuple("list", column.offsets);
    case Column::Type::kStruct:
      break;
  }
  return tuple("struct");
}

// The status and the output of the command. They are bytes, since a path need not be UTF-8.
nb::tuple export_tables(const std::vector<fs::path>& paths, const fs::path& out, const nb::callable& write) {
  try {
    const tables::ExportMessages messages =
        tables::export_tables(paths, out, [&](const fs::path& file, const Column& rows, bool is_last) {
          write(file, column_tuple(rows), is_last);
        });
    return nb::make_tuple(0, copy_of(messages.summary), copy_of(messages.warnings));
  } catch (const std::runtime_error& error) {
    return nb::make_tuple(2, nb::bytes(""), copy_of("whynan: " + escape_controls(error.what()) + "\n"));
  }
}

}  // namespace

void bind_tables(nb::module_& module) { module.def("export_tables", export_tables); }

}  // namespace whynan::python
