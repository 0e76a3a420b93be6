#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "whynan/health/scan.h"

namespace whynan::python {

namespace nb = nanobind;

// Keeps a Python array's memory alive and in place. Python names the dtype, from the format or the DLPack
// code.
class BorrowedArray {
 public:
  static BorrowedArray from_buffer(nb::handle exporter) {
    auto buffer = std::make_unique<Py_buffer>();
    if (PyObject_GetBuffer(exporter.ptr(), buffer.get(), PyBUF_RECORDS_RO) != 0) throw nb::python_error();
    BorrowedArray array;
    array.data_ = buffer->buf;
    array.shape_.assign(buffer->shape, buffer->shape + buffer->ndim);
    if (buffer->strides != nullptr) array.strides_.assign(buffer->strides, buffer->strides + buffer->ndim);
    array.buffer_.reset(buffer.release());
    return array;
  }

  static BorrowedArray from_dlpack(const nb::ndarray<nb::ro>& tensor) {
    BorrowedArray array;
    array.tensor_ = tensor;
    array.data_ = tensor.data();
    const int type = tensor.device_type();
    if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
      array.device_ = Device::kCuda;
      array.device_index_ = tensor.device_id();
    } else if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
      throw std::invalid_argument("it is not in CPU or CUDA memory");
    }
    for (size_t axis = 0; axis < tensor.ndim(); ++axis) {
      array.shape_.push_back(static_cast<int64_t>(tensor.shape(axis)));
      array.strides_.push_back(tensor.stride(axis) * static_cast<int64_t>(tensor.itemsize()));
    }
    return array;
  }

  [[nodiscard]] ScanOptions scan_options(int threads) const {
    return {.threads = threads,
            .stream = reinterpret_cast<void*>(stream)};  // NOLINT(performance-no-int-to-ptr)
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
    return {data_, dtype, shape_, strides_, device_, device_index_};
  }

  uintptr_t stream = 0;  // on which a CUDA array is ready to be read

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
  int device_index_ = 0;
};

}  // namespace whynan::python
