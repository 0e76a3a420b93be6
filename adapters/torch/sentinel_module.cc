#include "sentinel_module.h"

#include "python_tensors.h"
#include "sentinel.h"

namespace whynan::torch_adapter {
namespace {

template <void (*kFunction)()>
PyObject* with_nothing(Given /*given*/) {
  return without_gil([] { return kFunction(), true; });
}

template <bool (*kFunction)(sentinel::Tensors)>
PyObject* with_tensors(Given given) {
  return without_gil([tensors = tensors_in(given[0])] { return kFunction(tensors); });
}

template <bool (*kFunction)(sentinel::Tensors, bool)>
PyObject* with_tensors_and_flag(Given given) {
  return without_gil(
      [tensors = tensors_in(given[0]), flag = given[1] == Py_True] { return kFunction(tensors, flag); });
}

PyObject* start_sentinel(Given given) {
  tensor_type = reinterpret_cast<PyTypeObject*>(given[0]);
  return without_gil([on = given[1] == Py_True, only_devices = given[2] == Py_True] {
    return sentinel::start(on, only_devices), true;
  });
}

template <bool (*kFunction)()>
PyObject* asks(Given /*given*/) {
  return without_gil(kFunction);
}

PyObject* is_thread_paused(Given /*given*/) { return PyBool_FromLong(sentinel::is_thread_paused() ? 1 : 0); }

PyObject* flag_writes(Given given) {
  auto* storage = static_cast<c10::StorageImpl*>(PyLong_AsVoidPtr(given[0]));
  return without_gil([storage] { return sentinel::flag_writes(storage), true; });
}

PyObject* disable(Given given) {
  return without_gil([why = PyUnicode_AsUTF8(given[0])] { return sentinel::disable(why), true; });
}

template <bool (*kFunction)(sentinel::Tensors, sentinel::Tensors)>
PyObject* with_two_lists(Given given) {
  return without_gil(
      [first = tensors_in(given[0]), second = tensors_in(given[1])] { return kFunction(first, second); });
}

constexpr const char* kGraph = "whynan.CapturedGraph";

PyObject* end_capture(Given /*given*/) {
  std::unique_ptr<CapturedGraph> graph;
  PyObject* done = without_gil([&] { return graph = sentinel::end_capture(), true; });
  if (done == nullptr) return nullptr;
  Py_DECREF(done);
  if (!graph) Py_RETURN_NONE;
  return PyCapsule_New(graph.release(), kGraph, [](PyObject* capsule) {
    delete static_cast<CapturedGraph*>(PyCapsule_GetPointer(capsule, kGraph));
  });
}

PyObject* after_graph(Given given) {
  auto* graph = static_cast<CapturedGraph*>(PyCapsule_GetPointer(given[0], kGraph));
  return without_gil(
      [graph, state = tensors_in(given[1])] { return sentinel::after_graph(*graph, state.at(0)); });
}

}  // namespace

PyMethodDef* sentinel_methods() {
  static std::array methods{method<start_sentinel>("start_sentinel"),
                            method<disable>("disable"),
                            method<with_nothing<sentinel::wake>>("wake"),
                            method<with_nothing<sentinel::skip_checks_if_due>>("skip_checks_if_due"),
                            method<asks<sentinel::settle>>("settle"),
                            method<asks<sentinel::cut_tape>>("cut_tape"),
                            method<is_thread_paused>("is_thread_paused"),
                            method<with_tensors<sentinel::check>>("check"),
                            method<with_tensors<sentinel::before_backward>>("before_backward"),
                            method<with_tensors<sentinel::flag_roots>>("flag_roots"),
                            method<flag_writes>("flag_writes"),
                            method<with_tensors_and_flag<sentinel::after_backward>>("after_backward"),
                            method<with_tensors_and_flag<sentinel::before_update>>("before_update"),
                            method<with_two_lists<sentinel::after_update>>("after_update"),
                            method<with_two_lists<sentinel::flag_update>>("flag_update"),
                            method<asks<sentinel::were_updates_sound>>("were_updates_sound"),
                            method<with_nothing<sentinel::begin_capture>>("begin_capture"),
                            method<end_capture>("end_capture"),
                            method<after_graph>("after_graph"),
                            PyMethodDef{}};
  return methods.data();
}

}  // namespace whynan::torch_adapter
