// Follows each call of a compiled function, whoever holds it.
//
// A patch of a module would miss a function that a variable holds already. So the function itself gets a
// subtype of its type for a while, which Python calls by its `tp_call`.

#include <array>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bindings.h"
#include "followed_slots.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

// By function. They own both objects, and are never destroyed, since a call may come as the process exits.
auto& hooks = *new std::unordered_map<PyObject*, PyObject*>;
auto& subtypes = *new std::unordered_map<PyTypeObject*, PyTypeObject*>;

PyObject* call_and_follow(PyObject* function, PyObject* arguments, PyObject* options) {
  const PyTypeObject* type = Py_TYPE(function);
  PyObject* result =
      (type->tp_call == call_and_follow ? type->tp_base : type)->tp_call(function, arguments, options);
  const auto found = hooks.find(function);
  if (result == nullptr || found == hooks.end()) return result;
  PyObject* hook = Py_NewRef(found->second);
  PyObject* outcome =
      PyObject_CallFunctionObjArgs(hook, arguments, options != nullptr ? options : Py_None, result, nullptr);
  Py_DECREF(hook);
  if (outcome == nullptr) Py_CLEAR(result);
  Py_XDECREF(outcome);
  return result;
}

// The subtype's own `__doc__` and `__module__` would hide the function's.
PyObject* attribute_as_before(PyObject* function, PyObject* name) {
  PyTypeObject* subtype = Py_TYPE(function);
  Py_SET_TYPE(function, subtype->tp_base);
  PyObject* value = PyObject_GetAttr(function, name);
  if (hooks.contains(function)) Py_SET_TYPE(function, subtype);
  return value;
}

// The type's own kind of bound method would go straight to the code.
PyObject* bind_as_method(PyObject* function, PyObject* instance, PyObject* /*owner*/) {
  return instance == nullptr ? Py_NewRef(function) : PyMethod_New(function, instance);
}

PyTypeObject* subtype_of(PyTypeObject* base) {
  PyTypeObject*& subtype = subtypes[base];
  if (subtype != nullptr) return subtype;
  std::array<PyType_Slot, 4> slots = {{{Py_tp_call, reinterpret_cast<void*>(call_and_follow)},
                                       {Py_tp_getattro, reinterpret_cast<void*>(attribute_as_before)}}};
  if (PyType_HasFeature(base, Py_TPFLAGS_METHOD_DESCRIPTOR) != 0)
    slots[2] = {Py_tp_descr_get, reinterpret_cast<void*>(bind_as_method)};
  PyType_Spec spec{"builtins.builtin_function_or_method", 0, 0, Py_TPFLAGS_DEFAULT, slots.data()};
  const bool was_base = PyType_HasFeature(base, Py_TPFLAGS_BASETYPE) != 0;
  base->tp_flags |= Py_TPFLAGS_BASETYPE;
  subtype =
      reinterpret_cast<PyTypeObject*>(PyType_FromSpecWithBases(&spec, reinterpret_cast<PyObject*>(base)));
  if (!was_base) base->tp_flags &= ~Py_TPFLAGS_BASETYPE;
  if (subtype == nullptr) throw nb::python_error();
  return subtype;
}

}  // namespace

void bind_followed_calls(nanobind::module_& module) {
  bind_followed_slots(module);
  module.def("follow_calls", [](nb::handle function, nb::handle hook) {
    if (hooks.contains(function.ptr()) || Py_TYPE(function.ptr())->tp_call == nullptr) return;
    PyTypeObject* subtype = subtype_of(Py_TYPE(function.ptr()));
    hooks.emplace(function.inc_ref().ptr(), hook.inc_ref().ptr());
    Py_INCREF(subtype);  // the collector may count a reference from each instance
    Py_SET_TYPE(function.ptr(), subtype);
  });
  module.def("stop_following_calls", [] {
    const std::vector<std::pair<PyObject*, PyObject*>> followed(hooks.begin(), hooks.end());
    hooks.clear();
    for (const auto& [function, hook] : followed) {
      if (Py_TYPE(function)->tp_call == call_and_follow) Py_SET_TYPE(function, Py_TYPE(function)->tp_base);
    }
    for (const auto& [function, hook] : followed) {
      Py_DECREF(hook);
      Py_DECREF(function);
    }
  });
}

}  // namespace whynan::python
