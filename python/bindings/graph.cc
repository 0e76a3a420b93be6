#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "whynan/graph/selection.h"

namespace whynan::python {

void bind_graph(nanobind::module_& module) {
  using graph::Filter;
  using ByField = std::array<std::vector<std::string>, 3>;
  nanobind::class_<Filter>(module, "Filter")
      .def("__init__",
           [](Filter* self, const ByField& allowed, const ByField& denied) {
             Filter filter;
             for (const Filter::Field field : {Filter::kNode, Filter::kOp, Filter::kDType}) {
               for (const std::string& regex : allowed[field]) filter.add(field, true, regex);
               for (const std::string& regex : denied[field]) filter.add(field, false, regex);
             }
             new (self) Filter(std::move(filter));
           })
      .def("passes", [](Filter& filter, std::string_view node, std::string_view op, std::string_view dtype) {
        return filter.passes(node, node, op, dtype);
      });
}

}  // namespace whynan::python
