// Runs a function on the threads that are running already, before Python 3.12. See whynan/_threads.py.

#include <set>

#include "bindings.h"

namespace whynan::python {
namespace {

#if PY_VERSION_HEX < 0x030C0000

// What a thread is to run, and the tracer that it had, such as a debugger's.
struct PendingTask {
  nanobind::object task;
  Py_tracefunc tracer;
  nanobind::object tracer_state;
};

int run_pending_task(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) {
  const PendingTask pending = *static_cast<PendingTask*>(PyCapsule_GetPointer(capsule, nullptr));
  PyEval_SetTrace(pending.tracer, pending.tracer_state.ptr());
  if (!nanobind::steal(PyObject_CallNoArgs(pending.task.ptr())).is_valid()) return -1;
  return pending.tracer != nullptr ? pending.tracer(pending.tracer_state.ptr(), frame, event, argument) : 0;
}

void trace_other_threads_once(const nanobind::object& task) {
  std::set<uint64_t> visited{PyThreadState_GetID(PyThreadState_Get())};
  // From the head each time, since an audit hook may run meanwhile and let a thread end.
  const auto next = [&] {
    PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (thread != nullptr && !visited.insert(PyThreadState_GetID(thread)).second)
      thread = PyThreadState_Next(thread);
    return thread;
  };
  while (PyThreadState* thread = next()) {
    if (thread->c_tracefunc == run_pending_task) continue;
    const nanobind::capsule pending(
        new PendingTask{task, thread->c_tracefunc, nanobind::borrow(thread->c_traceobj)},
        [](void* done) noexcept { delete static_cast<PendingTask*>(done); });
    if (_PyEval_SetTrace(thread, run_pending_task, pending.ptr()) != 0) throw nanobind::python_error();
  }
}

#endif

}  // namespace

void bind_threads([[maybe_unused]] nanobind::module_& module) {
#if PY_VERSION_HEX < 0x030C0000
  module.def("trace_other_threads_once", trace_other_threads_once);
#endif
}

}  // namespace whynan::python
