#pragma once

#include <Python.h>
// Python.h comes first.
#include <ATen/core/Tensor.h>

#include <vector>

#include "whynan/released_gil.h"

// What the adapter's Python functions have in common.
namespace whynan::torch_adapter {

inline PyTypeObject* tensor_type = nullptr;

// A tensor, or those in lists, tuples and the values of dicts.
std::vector<at::Tensor> tensors_in(PyObject* object);

template <class Work>
PyObject* without_gil(const Work& work) {
  bool result = false;
  try {
    const ReleasedGil released;
    result = work();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  return PyBool_FromLong(result ? 1 : 0);
}

// Only whynan calls these, and always with the right arguments.
using Given = PyObject* const*;

template <PyObject* (*kFunction)(Given)>
PyMethodDef method(const char* name) {
  const auto call = +[](PyObject*, Given given, Py_ssize_t) { return kFunction(given); };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, nullptr};
}

}  // namespace whynan::torch_adapter
