#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <memory>
#include <string>

#include "bindings.h"
#include "whynan/health/scan.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

// Keeps a Python array's memory alive and in place. Python names the dtype, from the format or the DLPack
// code.
class HostArray {
 public:
  static HostArray from_buffer(nb::handle exporter) {
    auto buffer = std::make_unique<Py_buffer>();
    if (PyObject_GetBuffer(exporter.ptr(), buffer.get(), PyBUF_RECORDS_RO) != 0) throw nb::python_error();
    HostArray array;
    array.data_ = buffer->buf;
    array.shape_.assign(buffer->shape, buffer->shape + buffer->ndim);
    if (buffer->strides != nullptr) array.strides_.assign(buffer->strides, buffer->strides + buffer->ndim);
    array.buffer_.reset(buffer.release());
    return array;
  }

  static HostArray from_dlpack(const nb::ndarray<nb::ro>& tensor) {
    HostArray array;
    array.tensor_ = tensor;
    array.data_ = tensor.data();
    array.device_ =
        tensor.device_type() == nb::device::cpu::value || tensor.device_type() == nb::device::cuda_host::value
            ? Device::kCpu
            : Device::kCuda;
    for (size_t axis = 0; axis < tensor.ndim(); ++axis) {
      array.shape_.push_back(static_cast<int64_t>(tensor.shape(axis)));
      array.strides_.push_back(tensor.stride(axis) * static_cast<int64_t>(tensor.itemsize()));
    }
    return array;
  }

  [[nodiscard]] nb::tuple dlpack_dtype() const {
    const nb::dlpack::dtype dtype = tensor_.is_valid() ? tensor_.dtype() : nb::dlpack::dtype{};
    return nb::make_tuple(dtype.code, dtype.bits, dtype.lanes);
  }

  [[nodiscard]] TensorView view(std::string_view dtype_name) const {
    const DType dtype = dtype_named(dtype_name).value_or(DType::kUnknown);
    const int64_t item_size = buffer_ ? buffer_->itemsize : static_cast<int64_t>(tensor_.itemsize());
    if (info(dtype).size != item_size) {
      throw std::invalid_argument("cannot read items of " + std::to_string(item_size) + " bytes as " +
                                  std::string(dtype_name));
    }
    return {data_, dtype, shape_, strides_, device_};
  }

 private:
  struct ReleaseBuffer {
    void operator()(Py_buffer* buffer) const {
      PyBuffer_Release(buffer);
      delete buffer;
    }
  };

  std::unique_ptr<Py_buffer, ReleaseBuffer> buffer_;
  nb::ndarray<nb::ro> tensor_;
  const void* data_ = nullptr;
  Shape shape_;
  Shape strides_;
  Device device_ = Device::kCpu;
};

template <Health (*kScan)(const TensorView&, const ScanOptions&)>
Health scan(const HostArray& array, std::string_view dtype, int threads) {
  const TensorView view = array.view(dtype);
  const nb::gil_scoped_release unlocked;
  return kScan(view, {.threads = threads});
}

}  // namespace

void bind_health(nb::module_& module) {
  nb::class_<HostArray>(module, "HostArray")
      .def_static("from_buffer", &HostArray::from_buffer)
      .def_static("from_dlpack", &HostArray::from_dlpack, nb::arg().noconvert())
      .def_prop_ro("dlpack_dtype", &HostArray::dlpack_dtype)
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
      .def("merge", &merge)
      .def("negate", &negate);

  module.def("instruction_set", &instruction_set);
}

}  // namespace whynan::python
