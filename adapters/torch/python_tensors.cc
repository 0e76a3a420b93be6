#include "python_tensors.h"
// Python.h comes first.
#include <ATen/PythonTorchFunctionTLS.h>

namespace whynan::torch_adapter {
namespace {

void gather(PyObject* object, std::vector<at::Tensor>& tensors, int depth) {
  if (PyObject_TypeCheck(object, tensor_type) != 0) {
    static PyObject* const name = PyUnicode_InternFromString("_cdata");
    PyObject* address = PyObject_GetAttr(object, name);
    if (address == nullptr) return PyErr_Clear();
    auto* impl = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address));
    Py_DECREF(address);
    tensors.emplace_back(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
  } else if (depth > 0 && (PyList_Check(object) || PyTuple_Check(object))) {
    for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(object); ++index)
      gather(PySequence_Fast_GET_ITEM(object, index), tensors, depth - 1);
  } else if (depth > 0 && PyDict_Check(object)) {
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(object, &place, nullptr, &value) != 0;)
      gather(value, tensors, depth - 1);
  }
}

}  // namespace

std::vector<at::Tensor> tensors_in(PyObject* object) {
  // A subclass would see each read of an attribute.
  using at::impl::PythonTorchFunctionTLS;
  const auto state = PythonTorchFunctionTLS::get_disabled_state();
  PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  std::vector<at::Tensor> tensors;
  constexpr int kMaxDepth = 3;
  gather(object, tensors, kMaxDepth);
  PythonTorchFunctionTLS::set_disabled_state(state);
  return tensors;
}

}  // namespace whynan::torch_adapter
