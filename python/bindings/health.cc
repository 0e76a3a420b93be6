#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "borrowed_array.h"
#include "no_gil.h"
#include "whynan/health/scan.h"

namespace whynan::python {
namespace {

template <Health (*kScan)(const TensorView&, const ScanOptions&)>
Health scan(const BorrowedArray& array, std::string_view dtype, int threads) {
  const TensorView view = array.view(dtype);
  const ReleasedGil unlocked;
  return kScan(view, array.scan_options(threads));
}

}  // namespace

void bind_health(nb::module_& module) {
  nb::class_<BorrowedArray>(module, "BorrowedArray")
      .def_static("from_buffer", &BorrowedArray::from_buffer)
      .def_static("from_dlpack", &BorrowedArray::from_dlpack, nb::arg().noconvert())
      .def_prop_ro("dlpack_dtype", &BorrowedArray::dlpack_dtype)
      .def_rw("stream", &BorrowedArray::stream)
      .def("check", &scan<check>, nb::arg("dtype"), nb::arg("threads"))
      .def("summarize", &scan<summarize>, nb::arg("dtype"), nb::arg("threads"));

  nb::class_<Health>(module, "RawHealth")
      .def_ro("has_nan", &Health::has_nan)
      .def_ro("has_pos_inf", &Health::has_pos_inf)
      .def_ro("has_neg_inf", &Health::has_neg_inf)
      .def_ro("largest", &Health::largest)
      .def_ro("count", &Health::count)
      .def_ro("nan", &Health::nan)
      .def_ro("neg_inf", &Health::neg_inf)
      .def_ro("pos_inf", &Health::pos_inf)
      .def_ro("negative", &Health::negative)
      .def_ro("zero", &Health::zero)
      .def_ro("positive", &Health::positive)
      .def_ro("subnormal", &Health::subnormal)
      .def_ro("min", &Health::min)
      .def_ro("max", &Health::max)
      .def_ro("min_remainder", &Health::min_remainder)
      .def_ro("max_remainder", &Health::max_remainder)
      .def_ro("mean", &Health::mean)
      .def_prop_ro("variance", &Health::variance)
      .def("merge", [](const Health& one, const Health& other) { return merge(one, other); })
      .def("negate", &negate);

  module.def("instruction_set", &instruction_set);
}

}  // namespace whynan::python
