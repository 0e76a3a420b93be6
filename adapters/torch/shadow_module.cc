#include "shadow_module.h"
// Python.h comes first.
#include <ATen/PythonTorchFunctionTLS.h>

#include <span>

#include "kernels.h"
#include "python_tensors.h"
#include "shadow.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

const void* cast_op = nullptr;
PyObject* in_float64 = nullptr;  // the keywords that ask for that, on the host

// To read any other object again might run the program's code.
bool holds_numbers(PyObject* data) {
  if (PyList_CheckExact(data) || PyTuple_CheckExact(data))
    return std::ranges::all_of(std::span(PySequence_Fast_ITEMS(data), PySequence_Fast_GET_SIZE(data)),
                               holds_numbers);
  return PyFloat_Check(data) || PyLong_CheckExact(data) ||
         std::string_view(Py_TYPE(data)->tp_name) == "numpy.ndarray";
}

void follow_numbers(PyObject* constructor, PyObject* data, PyObject* result) {
  constexpr int64_t kMaxElements = 1 << 20;
  if (!PyObject_TypeCheck(result, tensor_type)) return;
  const at::Tensor tensor = tensors_in(result).at(0);
  if (!is_plain(tensor) || !tensor.is_floating_point() || tensor.scalar_type() == at::kDouble ||
      tensor.numel() > kMaxElements || !tensor.storage().resizable() || !holds_numbers(data)) {
    return;
  }
  using at::impl::PythonTorchFunctionTLS;
  const auto state = PythonTorchFunctionTLS::get_disabled_state();
  PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  const OnlyKernels only_kernels;
  const Reference arguments(PyTuple_Pack(1, data));
  const Reference exact(arguments ? Py_TYPE(constructor)->tp_call(constructor, arguments.get(), in_float64)
                                  : nullptr);
  PythonTorchFunctionTLS::set_disabled_state(state);
  if (!exact) return PyErr_Clear();
  const at::Tensor numbers = tensors_in(exact.get()).at(0).clone();  // it may be NumPy's memory
  const ReleasedGil released;
  shadow::follow_conversion(numbers, tensor, cast_op);
}

// `torch.tensor` rounds Python's numbers before any op sees them. It has no fast entry, so this becomes its
// own, and the function stays the object that compilers know.
PyObject* construct(PyObject* constructor, PyObject* const* given, size_t flagged_count, PyObject* names) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  const Reference arguments(PyTuple_New(count));
  const Reference keywords(names != nullptr ? PyDict_New() : nullptr);
  if (!arguments || (names != nullptr && !keywords)) return nullptr;
  for (Py_ssize_t index = 0; index < count; ++index)
    PyTuple_SET_ITEM(arguments.get(), index, Py_NewRef(given[index]));
  for (Py_ssize_t index = 0; names != nullptr && index < PyTuple_GET_SIZE(names); ++index) {
    if (PyDict_SetItem(keywords.get(), PyTuple_GET_ITEM(names, index), given[count + index]) != 0)
      return nullptr;
  }
  PyObject* result = Py_TYPE(constructor)->tp_call(constructor, arguments.get(), keywords.get());
  const bool is_watched =
      c10::impl::tls_is_dispatch_key_included(kKey) && !c10::impl::tls_is_dispatch_key_excluded(kKey);
  try {
    if (result != nullptr && count > 0 && is_watched && shadow::is_following())
      follow_numbers(constructor, given[0], result);
  } catch (const std::exception&) {  // the tensor is then taken for exact
  }
  return result;
}

// Takes the shadow's capsule or None, torch.Tensor, the op `cast`, the constructors, and `in_float64`.
PyObject* start_shadow(Given given) {
  const bool is_on = given[0] != Py_None;
  tensor_type = reinterpret_cast<PyTypeObject*>(given[1]);
  cast_op = PyLong_AsVoidPtr(given[2]);
  in_float64 = Py_NewRef(given[4]);
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(given[3]); ++index) {
    PyObject* function = PyTuple_GET_ITEM(given[3], index);
    if (PyCFunction_Check(function) && (PyCFunction_GET_FLAGS(function) & METH_VARARGS) != 0)
      reinterpret_cast<PyCFunctionObject*>(function)->vectorcall = is_on ? construct : nullptr;
  }
  const void* core = is_on ? PyCapsule_GetPointer(given[0], PyCapsule_GetName(given[0])) : nullptr;
  return without_gil([&] { return shadow::start(static_cast<const WhynanShadowApi*>(core)), true; });
}

// Counts the ops of a compiled call that it does not follow.
PyObject* shadows_ops(Given given) {
  if (shadow::is_following()) Py_RETURN_TRUE;
  shadow::ops_to_rest = std::max<int64_t>(shadow::ops_to_rest - PyLong_AsLongLong(given[0]), 0);
  Py_RETURN_FALSE;
}

PyObject* wants_shadow_replay(Given given) {
  return without_gil([ops = PyLong_AsLongLong(given[0]), bytes = PyLong_AsLongLong(given[1])] {
    return shadow::wants_replay(ops, bytes);
  });
}

PyObject* only_shadow_thread(Given /*given*/) {
  is_thread_only_shadowed() = true;
  Py_RETURN_NONE;
}

PyObject* judge_rounding(Given given) {
  return without_gil([tensors = tensors_in(given[0]), op = PyLong_AsVoidPtr(given[1])] {
    for (const at::Tensor& tensor : tensors) shadow::judge_result(tensor, op);
    return true;
  });
}

PyObject* shadow_twin(Given given) {
  return without_gil(
      [tensor = tensors_in(given[0]), twin = tensors_in(given[1]), is_gradient = given[2] == Py_True] {
        if (tensor.size() == 1 && twin.size() == 1) shadow::take_from_twin(tensor[0], twin[0], is_gradient);
        return true;
      });
}

PyObject* shadow_let_go(Given /*given*/) {
  return without_gil([] { return shadow::let_go(), true; });
}

PyObject* before_unseen_write(Given given) {
  return without_gil([tensors = tensors_in(given[0])] {
    std::ranges::for_each(tensors, shadow::before_unseen_write);
    return true;
  });
}

}  // namespace

PyMethodDef* shadow_methods() {
  static std::array methods{method<start_shadow>("start_shadow"),
                            method<shadows_ops>("shadows_ops"),
                            method<wants_shadow_replay>("wants_shadow_replay"),
                            method<only_shadow_thread>("only_shadow_thread"),
                            method<judge_rounding>("judge_rounding"),
                            method<shadow_twin>("shadow_twin"),
                            method<shadow_let_go>("shadow_let_go"),
                            method<before_unseen_write>("before_unseen_write"),
                            PyMethodDef{}};
  return methods.data();
}

}  // namespace whynan::torch_adapter
