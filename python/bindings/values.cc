#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"

namespace whynan::python {
namespace nb = nanobind;

HeldValue::HeldValue(nb::handle array, DType dtype) {
  // With no format asked for, NumPy also exports types such as bfloat16.
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_C_CONTIGUOUS) != 0) throw nb::python_error();
  shape.assign(buffer.shape, buffer.shape + buffer.ndim);
  value = {{buffer.buf, buffer.itemsize == info(dtype).size ? dtype : DType::kUnknown, shape}, buffer.buf};
}

HeldValue::HeldValue(double literal) : number(literal) {
  value = {.view = {&number, DType::kFloat64}, .is_literal = true};
}

HeldValue::HeldValue(const Value& borrowed, nb::handle owner)
    : value(borrowed),
      shape(borrowed.view.shape.begin(), borrowed.view.shape.end()),
      owner(nb::borrow(owner)) {
  value.view.shape = shape;
}

uint64_t call_site_key() {
  uint64_t key = 1;
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid()) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
#if PY_VERSION_HEX >= 0x030B0000
    const int position = PyFrame_GetLasti(raw);
#else
    const int position = PyFrame_GetLineNumber(raw);
#endif
    key = (key ^ reinterpret_cast<uintptr_t>(code.ptr()) ^ (static_cast<uint64_t>(position) << 44U)) *
          0x9E3779B97F4A7C15U;
    key ^= key >> 32U;
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return key;
}

namespace {

struct PythonRerun {
  nb::handle function;
  size_t inputs;

  static bool run(void* context, double* const* stand_ins, size_t output, double* result, size_t count) {
    const nb::gil_scoped_acquire acquire;
    const auto& rerun = *static_cast<PythonRerun*>(context);
    nb::list addresses;
    for (size_t index = 0; index < rerun.inputs; ++index)
      addresses.append(reinterpret_cast<uintptr_t>(stand_ins[index]));
    return nb::cast<bool>(rerun.function(addresses, output, reinterpret_cast<uintptr_t>(result), count));
  }
};

// np.asarray takes a tensor's memory by this slot, with no call that Python could hook.
struct BufferWatch {
  getbufferproc original = nullptr;
  PyObject* callback = nullptr;
  bool always = false;  // and not only while a value has an origin
};
std::map<PyTypeObject*, BufferWatch> buffer_watches;

int watched_buffer(PyObject* tensor, Py_buffer* buffer, int flags) {
  thread_local bool is_inside = false;
  PyTypeObject* type = Py_TYPE(tensor);
  while (!buffer_watches.contains(type)) type = type->tp_base;
  const BufferWatch& watch = buffer_watches.at(type);
  const bool is_wanted = watch.callback != nullptr && (watch.always || Values::instance().holds_origins());
  if (is_wanted && !std::exchange(is_inside, true)) {
    PyObject* result = PyObject_CallOneArg(watch.callback, tensor);
    is_inside = false;
    if (result == nullptr) return -1;
    Py_DECREF(result);
  }
  return watch.original(tensor, buffer, flags);
}

void watch_buffer_reads(nb::handle owner, nb::handle callback, bool always) {
  auto* type = reinterpret_cast<PyTypeObject*>(owner.ptr());
  if (PyType_Check(owner.ptr()) == 0 || type->tp_as_buffer == nullptr)
    throw nb::type_error("it has no buffer");
  BufferWatch& watch = buffer_watches[type];
  if (watch.original == nullptr)
    watch.original = std::exchange(type->tp_as_buffer->bf_getbuffer, watched_buffer);
  watch.always = always;
  Py_XSETREF(watch.callback, callback.is_none() ? nullptr : callback.inc_ref().ptr());
}

void bind_types(nb::module_& module) {
  nb::class_<HeldValue>(module, "Value")
      .def("__init__", [](HeldValue* held, double literal) { new (held) HeldValue(literal); })
      .def("__init__", [](HeldValue* held, nb::handle array,
                          uint8_t dtype) { new (held) HeldValue(array, DType{dtype}); })
      .def_prop_rw(
          "home", [](const HeldValue& held) { return reinterpret_cast<uintptr_t>(held.value.home); },
          [](HeldValue& held, uintptr_t home) { held.value.home = pointer<void>(home); })
      .def_prop_ro("has_origins", [](const HeldValue& held) { return held.value.has_origins(); })
      .def_prop_ro(
          "is_from_gradient",
          [](const HeldValue& held) { return held.value.storage && held.value.storage->from_gradient; })
      .def("mark_as_weight",
           [](HeldValue& held) {
             if (held.value.storage) held.value.storage->weight = true;
           })
      .def_prop_ro("shape", [](const HeldValue& held) { return held.shape; })
      .def_prop_ro("dtype",
                   [](const HeldValue& held) { return std::string(info(held.value.view.dtype).name); })
      .def("content",
           [](const HeldValue& held) {
             return nb::bytes(held.value.view.data, static_cast<size_t>(held.value.bytes()));
           })
      .def("is_finite", [](const HeldValue& held) {
        return !is_inexact(held.value.view.dtype) || !check(held.value.view, {.threads = 1}).has_non_finite();
      });
  nb::class_<Place>(module, "Place")
      .def(
          "__init__",
          [](Place* place, uintptr_t op, uint32_t stack, uintptr_t derivative_of, bool backward,
             bool differentiable, Shape iteration) {
            new (place) Place{pointer<Op>(op),
                              stack,
                              pointer<Op>(derivative_of),
                              backward || derivative_of != 0,
                              differentiable,
                              std::move(iteration)};
          },
          nb::arg("op"), nb::arg("stack"), nb::arg("derivative_of") = 0, nb::arg("backward") = false,
          nb::arg("differentiable") = false, nb::arg("iteration") = Shape())
      .def_ro("stack", &Place::stack);
}

}  // namespace

void bind_values(nb::module_& module) {
  bind_types(module);
  module.def("watch_buffer_reads", watch_buffer_reads, nb::arg("type"), nb::arg("callback").none(),
             nb::arg("always") = false);
  nb::class_<Values>(module, "Values")
      .def(
          "observe",
          [](Values& values, const Place& place, Held inputs, Held outputs, nb::handle rerun) {
            PythonRerun context{rerun, inputs.size()};
            values.observe(place, Lent(inputs), Lent(outputs),
                           {rerun.is_none() ? nullptr : PythonRerun::run, &context});
          },
          nb::arg("place"), nb::arg("inputs"), nb::arg("outputs"), nb::arg("rerun").none(), NoGil())
      .def(
          "failed",
          [](Values& values, const Place& place, Held inputs) { values.failed(place, Lent(inputs)); },
          NoGil())
      .def(
          "passes",
          [](Values& values, const Place& call, Held outputs, int64_t ops) {
            return values.passes(call, Lent(outputs), ops);
          },
          NoGil())
      .def(
          "introduce",
          [](Values& values, uint32_t stack, HeldValue& held) { values.introduce(stack, held.value); },
          NoGil())
      .def(
          "loop_tested",
          [](Values& values, uint32_t stack, HeldValue& held) { values.loop_tested(stack, held.value); },
          NoGil())
      .def(
          "judge",
          [](Values& values, SinkKind kind, uint32_t stack, const std::string& op, Held judged,
             const std::vector<std::string>& names,
             bool differentiable) { values.judge(kind, stack, op, Lent(judged), names, differentiable); },
          nb::arg("kind"), nb::arg("stack"), nb::arg("op"), nb::arg("values"),
          nb::arg("names") = std::vector<std::string>(), nb::arg("differentiable") = false, NoGil())
      .def(
          "identify", [](Values& values, HeldValue& held) { values.identify(held.value); }, NoGil())
      .def(
          "inherit",
          [](Values& values, HeldValue& held, HeldValue& twin) {
            return values.inherit(held.value, twin.value);
          },
          NoGil())
      .def("holds_origins", &Values::holds_origins)
      .def("clear", &Values::clear, NoGil());
  module.attr("values") = nb::cast(&Values::instance(), nb::rv_policy::reference);
}

}  // namespace whynan::python
