// The boundary between the program's Python code and whynan's.
//
// A hook written as a Python function would show in tracebacks, shift each warning's `stacklevel`, stop the
// debugger, and catch what the program's signal handlers raise. So every call into whynan's Python code goes
// through `as_whynan`, and every call back out through `as_program`. In between, tracing is off and signal
// handlers wait. While the program's code runs, whynan's frames are taken off the stack.
//
// Python ends a daemon thread by unwinding it without the GIL, so the calls here hold nothing with a
// destructor.

#include <Python.h>
// Python.h comes first.
#include <structmember.h>

#include <array>
#include <csignal>
#include <deque>
#include <utility>

#include "bindings.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

#if PY_VERSION_HEX >= 0x030D0000
auto& top_frame(PyThreadState* thread) { return thread->current_frame; }
#elif PY_VERSION_HEX >= 0x030B0000
auto& top_frame(PyThreadState* thread) { return thread->cframe->current_frame; }
#else
auto& top_frame(PyThreadState* thread) { return thread->frame; }
void PyThreadState_EnterTracing(PyThreadState* thread) {
  ++thread->tracing;
  thread->cframe->use_tracing = 0;
}
void PyThreadState_LeaveTracing(PyThreadState* thread) {
  thread->cframe->use_tracing = --thread->tracing == 0 && (thread->c_tracefunc || thread->c_profilefunc);
}
#endif
using TopFrame = std::remove_reference_t<decltype(top_frame(nullptr))>;

// A raised exception, taken out of the thread. It owns its parts until they are put back.
struct Raised {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;

  static Raised take() {
    Raised raised;
    PyErr_Fetch(&raised.type, &raised.value, &raised.traceback);
    PyErr_NormalizeException(&raised.type, &raised.value, &raised.traceback);
    return raised;
  }
  void put_back() const { PyErr_Restore(type, value, traceback); }
};

// The outermost call of whynan's code that the program has made on a thread.
struct HookCall {
  TopFrame caller;
  int depth = 1;                  // more than 1 while one hook calls another
  PyObject* error = nullptr;      // the last that the program's code raised within this call
  PyObject* traceback = nullptr;  // of that error, before it passed our frames
};
thread_local HookCall* running_hook = nullptr;

// Calls that wait for the main thread to be in the program's code. The GIL guards these.
struct WaitingCall {
  PyObject* function;
  int signal;  // or 0 for a function with no arguments
};
std::deque<WaitingCall>& waiting_calls = *new std::deque<WaitingCall>;
bool is_scheduled = false;
// What a handler raised last. It is only compared: holding it would keep the program's frames alive.
std::pair<const void*, const void*> handlers_error;

PyObject* note_if_raised(PyObject* result) {
  if (result != nullptr) return result;
  const Raised raised = Raised::take();
  handlers_error = {raised.type, raised.value};
  raised.put_back();
  return nullptr;
}

void schedule_waiting_calls() {
  const auto run_first = [](void*) {
    is_scheduled = false;
    if (running_hook != nullptr) return 0;  // which schedules it again as it ends
    const auto [function, signal] = waiting_calls.front();
    waiting_calls.pop_front();
    schedule_waiting_calls();
    auto* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    PyObject* result = signal == 0 ? PyObject_CallNoArgs(function)
                                   : PyObject_CallFunction(function, "iO", signal, frame ? frame : Py_None);
    Py_XDECREF(note_if_raised(result));
    Py_DECREF(function);
    return result == nullptr ? -1 : 0;
  };
  if (!waiting_calls.empty() && !is_scheduled) is_scheduled = Py_AddPendingCall(run_first, nullptr) == 0;
}

// It calls `function`, and in every other way passes for `shown`.
struct Proxy {
  PyObject base;
  vectorcallfunc call;
  PyObject* function;
  PyObject* shown;
  PyObject* pickled;  // what __reduce__ gives, or None
  PyObject* weak_references;
  bool binds;
};
PyTypeObject* proxy_type = nullptr;

Proxy& proxy_of(PyObject* object) { return *reinterpret_cast<Proxy*>(object); }

PyObject* call_as_whynan(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  if (HookCall* outer = running_hook) {
    ++outer->depth;
    PyObject* result = PyObject_Vectorcall(proxy_of(self).function, arguments, count, names);
    --outer->depth;
    return result;
  }
  PyThreadState* thread = PyThreadState_Get();
  HookCall call{top_frame(thread)};
  running_hook = &call;
  PyThreadState_EnterTracing(thread);
  PyObject* result = PyObject_Vectorcall(proxy_of(self).function, arguments, count, names);
  PyThreadState_LeaveTracing(thread);
  running_hook = nullptr;
  if (result == nullptr) {
    Raised raised = Raised::take();
    if (raised.value == call.error) {
      std::swap(raised.traceback, call.traceback);
      PyException_SetTraceback(raised.value, raised.traceback != nullptr ? raised.traceback : Py_None);
    }
    raised.put_back();
  }
  Py_XDECREF(call.error);
  Py_XDECREF(call.traceback);
  schedule_waiting_calls();
  return result;
}

PyObject* call_outside_hooks(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  HookCall* call = running_hook;
  if (call == nullptr) return PyObject_Vectorcall(proxy_of(self).function, arguments, count, names);
  PyThreadState* thread = PyThreadState_Get();
  const TopFrame ours = std::exchange(top_frame(thread), call->caller);
  running_hook = nullptr;
  PyThreadState_LeaveTracing(thread);
  schedule_waiting_calls();
  PyObject* result = PyObject_Vectorcall(proxy_of(self).function, arguments, count, names);
  PyThreadState_EnterTracing(thread);
  running_hook = call;
  top_frame(thread) = ours;
  if (result == nullptr) {
    const Raised raised = Raised::take();
    Py_XSETREF(call->error, Py_XNewRef(raised.value));
    Py_XSETREF(call->traceback, Py_XNewRef(raised.traceback));
    raised.put_back();
  }
  return result;
}

PyObject* call_as_program(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  // Deeper down, it is whynan that has called a patched function, for ends of its own.
  if (running_hook != nullptr && running_hook->depth > 1)
    return PyObject_Vectorcall(proxy_of(self).function, arguments, count, names);
  return call_outside_hooks(self, arguments, count, names);
}

// For a function that the program has asked us to call. What it raises is the program's, as with a handler.
PyObject* call_as_callback(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  return note_if_raised(call_outside_hooks(self, arguments, count, names));
}

PyObject* call_as_handler(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) {
  PyObject* handler = proxy_of(self).function;
  if (running_hook == nullptr || PyVectorcall_NARGS(count) != 2)
    return note_if_raised(PyObject_Vectorcall(handler, arguments, count, names));
  waiting_calls.push_back({Py_NewRef(handler), static_cast<int>(PyLong_AsLong(arguments[0]))});
  Py_RETURN_NONE;
}

PyObject* proxy_attribute(PyObject* self, PyObject* name) {
  const auto is = [name](const char* text) { return PyUnicode_CompareWithASCIIString(name, text) == 0; };
  // Those of `shown` would go round the hook.
  const bool is_own = is("__call__") || (proxy_of(self).binds && is("__get__")) ||
                      (proxy_of(self).pickled != Py_None && (is("__reduce_ex__") || is("__reduce__")));
  return is_own ? PyObject_GenericGetAttr(self, name) : PyObject_GetAttr(proxy_of(self).shown, name);
}

PyObject* proxy_bound(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  const bool binds = proxy_of(self).binds && instance != nullptr && instance != Py_None;
  return binds ? PyMethod_New(self, instance) : Py_NewRef(self);
}

int proxy_traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(proxy_of(self).function);
  Py_VISIT(proxy_of(self).shown);
  Py_VISIT(proxy_of(self).pickled);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void proxy_free(PyObject* self) {
  PyObject_GC_UnTrack(self);
  PyObject_ClearWeakRefs(self);
  const Proxy& proxy = proxy_of(self);
  for (PyObject* part : {proxy.function, proxy.shown, proxy.pickled}) Py_DECREF(part);
  PyObject_GC_Del(self);
  Py_DECREF(proxy_type);
}

PyTypeObject* make_proxy_type() {
  static std::array<PyMemberDef, 3> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Proxy, call), READONLY},
       {"__weaklistoffset__", T_PYSSIZET, offsetof(Proxy, weak_references), READONLY}}};
  const auto reduce = +[](PyObject* self, PyObject*) { return Py_NewRef(proxy_of(self).pickled); };
  static std::array<PyMethodDef, 3> methods{
      {{"__reduce__", reduce, METH_NOARGS}, {"__reduce_ex__", reduce, METH_O}}};
  const auto slot = [](int kind, auto* value) { return PyType_Slot{kind, reinterpret_cast<void*>(value)}; };
  const auto set = +[](PyObject* self, PyObject* name, PyObject* value) {
    return PyObject_SetAttr(proxy_of(self).shown, name, value);
  };
  const auto compare = +[](PyObject* self, PyObject* other, int how) {
    return PyObject_RichCompare(proxy_of(self).shown, other, how);
  };
  std::array slots{slot(Py_tp_call, PyVectorcall_Call),
                   slot(Py_tp_getattro, proxy_attribute),
                   slot(Py_tp_setattro, set),
                   slot(Py_tp_descr_get, proxy_bound),
                   slot(
                       Py_tp_repr, +[](PyObject* self) { return PyObject_Repr(proxy_of(self).shown); }),
                   slot(
                       Py_tp_hash, +[](PyObject* self) { return PyObject_Hash(proxy_of(self).shown); }),
                   slot(Py_tp_richcompare, compare),
                   slot(Py_tp_traverse, proxy_traverse),
                   slot(Py_tp_dealloc, proxy_free),
                   slot(Py_tp_members, members.data()),
                   slot(Py_tp_methods, methods.data()),
                   PyType_Slot{}};
  PyType_Spec spec{"whynan._core.Proxy", sizeof(Proxy), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(type);
}

nb::object make_proxy(vectorcallfunc call, nb::handle function, nb::handle shown,
                      nb::handle pickled = Py_None, bool binds = true) {
  nb::object object = nb::steal(PyType_GenericAlloc(proxy_type, 0));
  if (!object.is_valid()) throw nb::python_error();
  Proxy& proxy = proxy_of(object.ptr());
  proxy.call = call;
  proxy.function = function.inc_ref().ptr();
  proxy.shown = shown.inc_ref().ptr();
  proxy.pickled = pickled.inc_ref().ptr();
  proxy.binds = binds;
  return object;
}

void bind_signals(nb::module_& module) {
  using namespace nb::literals;
  module.def("as_handler", [](nb::handle handler) { return make_proxy(call_as_handler, handler, handler); });
  module.def(
      "programs_handler",
      [](nb::handle handler) {
        const bool is_ours =
            Py_IS_TYPE(handler.ptr(), proxy_type) && proxy_of(handler.ptr()).call == call_as_handler;
        return is_ours ? nb::handle(proxy_of(handler.ptr()).function) : handler;
      },
      "handler"_a.none());
  // Setting a Python handler also resets what C code has installed for the signal, such as faulthandler.
  module.def("keeping_action", [](int signal, nb::handle change) {
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    change();
    sigaction(signal, &action, nullptr);
  });
  module.def("call_on_main_thread", [](nb::handle function) {
    waiting_calls.push_back({function.inc_ref().ptr(), 0});
    schedule_waiting_calls();
  });
  module.def("is_from_handler", [](nb::handle error) {
    return handlers_error.first == error.type().ptr() && handlers_error.second == error.ptr();
  });
}

}  // namespace

void bind_proxies(nanobind::module_& module) {
  using namespace nb::literals;
  proxy_type = make_proxy_type();
  module.def("as_whynan", [](nb::handle function) { return make_proxy(call_as_whynan, function, function); });
  module.def("as_program",
             [](nb::handle function) { return make_proxy(call_as_program, function, function); });
  module.def("as_callback",
             [](nb::handle function) { return make_proxy(call_as_callback, function, function); });
  module.def(
      "in_place_of",
      [](nb::handle original, nb::handle hook, nb::handle pickled, bool binds) {
        return make_proxy(call_as_whynan, hook, original, pickled, binds);
      },
      "original"_a, "hook"_a, "pickled"_a.none() = nb::none(), "binds"_a = true);
  bind_signals(module);
}

}  // namespace whynan::python
