// Runs a function on the threads that are running already, before Python 3.12, and notices
// those that Python did not start. See whynan/_threads.py.

#include <set>
#include <utility>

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

// Guarded by the GIL.
struct {
  allocfunc allocate = nullptr;
  PyObject* hook = nullptr;
  uint64_t turn = 0;  // of the hook
} first_objects;

PyObject* allocate_and_note(PyTypeObject* kind, Py_ssize_t items) {
  thread_local uint64_t noted_turn = 0;
  if (std::exchange(noted_turn, first_objects.turn) != first_objects.turn && first_objects.hook != nullptr) {
    const nanobind::error_scope pending_error;
    const nanobind::object hook = nanobind::borrow(first_objects.hook);
    if (!nanobind::steal(PyObject_CallNoArgs(hook.ptr())).is_valid()) PyErr_WriteUnraisable(hook.ptr());
  }
  return first_objects.allocate(kind, items);
}

// Calls `hook` on each thread, as it makes its first object of the class. For one class at a time.
void note_first_objects(const nanobind::type_object& kind, nanobind::handle hook) {
  allocfunc& slot = reinterpret_cast<PyTypeObject*>(kind.ptr())->tp_alloc;
  if (slot != allocate_and_note) first_objects.allocate = slot;
  slot = hook.is_none() ? first_objects.allocate : allocate_and_note;
  Py_XSETREF(first_objects.hook, hook.is_none() ? nullptr : hook.inc_ref().ptr());
  ++first_objects.turn;
}

}  // namespace

void bind_threads(nanobind::module_& module) {
  module.def("note_first_objects", note_first_objects, nanobind::arg("kind"), nanobind::arg("hook").none());
#if PY_VERSION_HEX < 0x030C0000
  module.def("trace_other_threads_once", trace_other_threads_once);
#endif
}

}  // namespace whynan::python
