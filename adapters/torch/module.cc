// The Python module of the PyTorch adapter. Its files are compiled as one, so that torch's headers are read
// once.

#include "python_bridge.h"
// Python.h comes first.
#include <ATen/Parallel.h>
#include <dlfcn.h>

#include "kernels.h"
#include "sentinel_module.h"
#include "shadow_module.h"
#include "tensors.h"
#include "watched_call.h"

namespace whynan::torch_adapter {
namespace {

// at::parallel_for is inline OpenMP code. Calling torch's own runtime by name needs no flag, and so can never
// bring in a second one.
void share_thread_pool() {
  struct Tasks {
    void (*task)(void*, int);
    void* context;
    int count;
  };
  Dl_info torch{};
  dladdr(reinterpret_cast<void*>(&at::get_num_threads), &torch);
  void* library = dlopen(torch.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  static const auto parallel =
      reinterpret_cast<void (*)(void (*)(void*), void*, unsigned, unsigned)>(dlsym(library, "GOMP_parallel"));
  static const auto team_size = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads"));
  static const auto team_place = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num"));
  if (parallel == nullptr || team_size == nullptr || team_place == nullptr) return;
  api->use_pool([] { return at::in_parallel_region() ? 1 : at::get_num_threads(); },
                [](int count, void (*task)(void*, int), void* context) {
                  Tasks tasks{task, context, count};
                  const auto work = [](void* shared) {
                    const Tasks& all = *static_cast<Tasks*>(shared);
                    for (int index = team_place(); index < all.count; index += team_size())
                      all.task(all.context, index);
                  };
                  parallel(work, &tasks, 0, 0);
                });
}

PyObject* attach(PyObject* /*module*/, PyObject* arguments) {
  PyObject* capsule = nullptr;
  PythonCallbacks callbacks;
  if (PyArg_ParseTuple(arguments, "OOOOOO", &capsule, &callbacks.plan_for, &callbacks.stack_id,
                       &callbacks.is_interruption, &callbacks.set_eval_frame,
                       &callbacks.module_call_code) == 0) {
    return nullptr;
  }
  api = static_cast<const WhynanApi*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  if (api == nullptr) return nullptr;
  Py_INCREF(arguments);
  set_callbacks(callbacks);
  try {
    prepare_tensors();
    share_thread_pool();
    register_kernels();
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

PyObject* activate(PyObject* /*module*/, PyObject* on) {
  set_active(on == Py_True);
  Py_RETURN_NONE;
}

PyObject* watch_thread(PyObject* /*module*/, PyObject* on) {
  const bool was_on = c10::impl::tls_is_dispatch_key_included(kKey);
  c10::impl::tls_set_dispatch_key_included(kKey, on == Py_True);
  return PyBool_FromLong(was_on ? 1 : 0);
}

PyObject* storage_address(PyObject* /*module*/, PyObject* tensor_address) {
  const auto* tensor = static_cast<const c10::TensorImpl*>(PyLong_AsVoidPtr(tensor_address));
  return tensor == nullptr ? nullptr : PyLong_FromVoidPtr(pinned_storage_of(*tensor));
}

PyObject* call_before_ops(PyObject* /*module*/, PyObject* function) {
  report_due_calls = function != Py_None ? function : nullptr;
  Py_RETURN_NONE;
}

PyObject* stand_at(PyObject* /*module*/, PyObject* arguments) {
  unsigned int stack = 0;
  unsigned long long node = 0;
  if (PyArg_ParseTuple(arguments, "IK", &stack, &node) == 0) return nullptr;
  earlier_place = {stack, node};
  Py_RETURN_NONE;
}

PyObject* current_node(PyObject* /*module*/, PyObject* /*nothing*/) {
  return PyLong_FromUnsignedLongLong(running_node());
}

std::array<PyMethodDef, 8> methods{{{"call_before_ops", call_before_ops, METH_O, nullptr},
                                    {"stand_at", stand_at, METH_VARARGS, nullptr},
                                    {"running_node", current_node, METH_NOARGS, nullptr},
                                    {"attach", attach, METH_VARARGS, nullptr},
                                    {"activate", activate, METH_O, nullptr},
                                    {"watch_thread", watch_thread, METH_O, nullptr},
                                    {"storage_address", storage_address, METH_O, nullptr}}};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "whynan_torch_adapter", nullptr, -1, methods.data()};

}  // namespace
}  // namespace whynan::torch_adapter

PyMODINIT_FUNC PyInit_whynan_torch_adapter() {
  PyObject* module = PyModule_Create(&whynan::torch_adapter::definition);
  if (module == nullptr) return nullptr;
  PyModule_AddFunctions(module, whynan::torch_adapter::sentinel_methods());
  PyModule_AddFunctions(module, whynan::torch_adapter::shadow_methods());
  return module;
}
