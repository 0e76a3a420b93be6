#include "tensorflow_eager.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <deque>

#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"
#include "tensorflow/c_api.h"
#include "tensorflow/devices.h"
#include "tensorflow/recompute.h"
#include "tensorflow/site.h"
#include "whynan/formats/tensorflow/tensor.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using namespace tf_adapter;

struct Callbacks {
  nb::object stack_here;     // its id, and whether an optimizer is running
  nb::object variable_here;  // the one that is being written
  nb::object read_variable;
};
Callbacks& callbacks = *new Callbacks;

struct StackHere {
  uint32_t id = 0;
  bool in_optimizer = false;
};

// The tape hands an op's attributes to its gradient, so their address names the op.
struct Forward {
  uint32_t stack = 0;
  const Op* op = nullptr;
};

// The GIL guards these.
std::unordered_map<uint64_t, StackHere> known_stacks;
std::unordered_map<const void*, Forward> forward_ops;
std::unordered_map<uint32_t, bool> writes_parameter;  // by stack, since asking Python is slow
nb::object& shadow_op = *new nb::object;
double ops_to_rest = INFINITY;  // of the shadow

struct Thread {
  int pauses = 0;
  int backward_passes = 0;
  Forward derivative_of;
};
thread_local Thread thread;

StackHere stack_here() {
  const uint64_t key = call_site_key();
  if (const auto known = known_stacks.find(key); known != known_stacks.end()) return known->second;
  const auto [id, in_optimizer] = nb::cast<std::pair<uint32_t, bool>>(callbacks.stack_here());
  return known_stacks[key] = {id, in_optimizer};
}

// From then on, a tensor on the host may be a copy too.
bool has_met_device = false;

// Eager tensors as values. Handles, strings and the like are left out. One on a GPU is copied, and keeps its
// address there as its home.
class Tensors : public std::vector<Value> {
 public:
  // False if one cannot be read.
  bool add_all(nb::handle tensors) {
    const nb::object items = nb::steal(PySequence_Fast(tensors.ptr(), "tensors"));
    if (!items.is_valid()) throw nb::python_error();
    PyObject** first = PySequence_Fast_ITEMS(items.ptr());
    return std::all_of(first, first + PySequence_Fast_GET_SIZE(items.ptr()),
                       [&](PyObject* one) { return add(one); });
  }

  bool add(nb::handle tensor) {
    if (!api.is_eager_tensor(tensor.ptr())) return true;
    void* handle = api.handle_of(tensor.ptr());
    const DType dtype = tf::dtype_of(api.TFE_TensorHandleDataType(handle));
    if (dtype == DType::kUnknown) return true;
    const char* device = api.TFE_TensorHandleBackingDeviceName(handle, status());
    if (has_failed() || !can_be_probed(device)) return !is_inexact(dtype);
    const void* home = api.TFE_TensorHandleDevicePointer(handle, status());
    if (has_failed()) return !is_inexact(dtype);
    const void* data = home;
    if (!is_host(device) && home != nullptr) {
      has_met_device = true;
      OwnedTensor copy(api.TFE_TensorHandleResolve(handle, status()));
      if (has_failed()) return false;
      data = api.TF_TensorData(copies.emplace_back(std::move(copy)).get());
    }
    Shape& shape = shapes_.emplace_back(api.TFE_TensorHandleNumDims(handle, status()));
    for (int axis = 0; axis < std::ssize(shape); ++axis)
      shape[axis] = api.TFE_TensorHandleDim(handle, axis, status());
    if (data == nullptr && element_count(shape) != 0) shape = {0};  // an output that was not filled
    push_back({{data, dtype, shape}, home});
    return true;
  }

  [[nodiscard]] bool has_floats() const {
    return std::any_of(begin(), end(), [](const Value& value) { return is_inexact(value.view.dtype); });
  }

  void find_origins_of_copies() {
    if (!has_met_device || !Values::instance().holds_origins()) return;
    const ReleasedGil release;
    for (Value& value : *this) find_origins_of_copy(value);
  }

  std::vector<OwnedTensor> copies;

 private:
  std::vector<Shape> shapes_;  // which move without their extents
};

void note_other_device() {
  const ReleasedGil release;
  whynan_api()->unwatched(kOtherDevices, true);
}

// A new finite tensor may have the memory and the content of a freed one that a NaN has decided.
void forget_past(Value& made) {
  const ReleasedGil release;
  Values::instance().inherit(made, Values::Origins{});
}

// For an op that is not followed. One that takes a handle may give back a tensor that it has stored.
void forget_past_of_results(nb::handle given, nb::handle results) {
  Tensors inputs;
  Tensors outputs;
  if (!Values::instance().holds_origins() || results.is_none() || !inputs.add_all(given) ||
      !outputs.add_all(results) || inputs.size() != nb::len(given))
    return;
  for (Value& output : outputs) {
    if (std::ranges::find(inputs, output.home, &Value::home) == inputs.end()) forget_past(output);
  }
}

bool is_resource(nb::handle tensor) {
  constexpr int kResource = 20;
  return api.is_eager_tensor(tensor.ptr()) &&
         api.TFE_TensorHandleDataType(api.handle_of(tensor.ptr())) == kResource;
}

void follow_tensors(OpSite& site, nb::handle given, nb::handle results, bool asks_variable) {
  const OpType& type = *site.type;
  Tensors inputs;
  Tensors outputs;
  if (!inputs.add_all(given) || !outputs.add_all(results)) return note_other_device();
  std::vector<nb::object> variables;
  if (type.kind == OpType::kWrites && !inputs.empty()) {
    // The indices of a sparse update may come last.
    const auto term = std::find_if(inputs.rbegin(), inputs.rend(),
                                   [](const Value& input) { return is_inexact(input.view.dtype); });
    const Value& written = term != inputs.rend() ? *term : inputs.back();
    if (type.needs_read_back(written.view.dtype) ||
        (type.arithmetic == OpType::kAdds && is_inexact(written.view.dtype) &&
         type.may_overflow_by(written.view.dtype, check(written.view, {.threads = 1}).largest))) {
      for (size_t handle = 0; handle == 0 || is_resource(given[handle]); ++handle)
        outputs.add(variables.emplace_back(
            callbacks.read_variable(given[handle], tf::data_type_of(written.view.dtype))));
    }
    const auto known = writes_parameter.find(site.place.stack);
    if (asks_variable && (known == writes_parameter.end() || Values::instance().holds_origins() ||
                          !outputs.empty() || (written.view.shape.empty() && stack_here().in_optimizer))) {
      site.variable = nb::cast<Variable>(callbacks.variable_here());
      writes_parameter[site.place.stack] |= site.variable.use == Variable::kParameter;
    } else if (asks_variable && known->second) {
      site.variable.use = Variable::kParameter;
    }
  } else if (!outputs.has_floats() &&
             !(type.kind == OpType::kComputes && Values::instance().holds_origins()) &&
             !(inputs.has_floats() && (type.judges_inputs() || type.kind != OpType::kComputes))) {
    return;
  }
  inputs.find_origins_of_copies();
  const ReleasedGil release;
  follow(site, site.place, inputs, outputs);
}

bool is_taped() { return !nb::steal(static_cast<PyObject*>(api.has_no_tape())).is(Py_True); }

StackHere stack_of_op() {
  return thread.derivative_of.op != nullptr ? StackHere{thread.derivative_of.stack} : stack_here();
}

Place place_of(const OpType& type, uint32_t stack, bool is_on_tape) {
  const bool is_backward = thread.backward_passes > 0;
  return {type.op, stack, thread.derivative_of.op, is_backward, is_on_tape && !is_backward};
}

// If so, it has counted the ops.
bool shadow_rests(double ops) {
  if (ops_to_rest <= 0) return false;
  ops_to_rest -= ops;
  return true;
}

void show_to_shadow(std::string_view name, nb::handle inputs, nb::handle attributes, nb::handle outputs) {
  if (name.starts_with("__") || shadow_rests(1)) return;
  const nb::object callback = shadow_op;  // another thread may end the recording
  callback(name, inputs, attributes, outputs, place_of(OpType::of(name), stack_of_op().id, is_taped()));
}

void observe_op(std::string_view name, nb::handle inputs, nb::handle attributes, nb::handle outputs) {
  OpSite site{&OpType::of(name)};
  // A function has probes of its own.
  if (name.starts_with("__")) return;
  if (site.type->kind == OpType::kIgnored) return forget_past_of_results(inputs, outputs);
  if (site.is_idle_when_finite() && !Values::instance().holds_origins()) return;
  const Forward forward = thread.derivative_of;
  const StackHere stack = stack_of_op();
  const bool is_on_tape = is_taped();
  site.place = place_of(*site.type, stack.id, is_on_tape);
  site.checks_gradient = stack.in_optimizer && site.type->op->traits.is(op_flag::kTests);
  if (is_on_tape)
    forward_ops[attributes.ptr()] = forward.op != nullptr ? forward : Forward{stack.id, site.type->op};
  follow_tensors(site, inputs, outputs, true);
}

// Runs `work`, and keeps all but Ctrl-C from the program.
template <class Work>
void never_throw(Work work) {
  if (thread.pauses > 0 || !Recorder::instance().is_recording()) return;
  ++thread.pauses;
  const std::unique_ptr<int, void (*)(int*)> resume(&thread.pauses, [](int* pauses) { --*pauses; });
  std::string reason;
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    reason = nb::repr(error.value()).c_str();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  const ReleasedGil release;
  note_failure(reason);
}

nb::handle op_callback(nb::handle type, nb::handle inputs, nb::handle attributes, nb::handle outputs,
                       nb::handle, nb::handle graph) {
  if (!graph.is_none()) return outputs;  // for the next callback
  never_throw([&] {
    const char* name = PyBytes_Check(type.ptr()) ? PyBytes_AsString(type.ptr()) : nb::cast<const char*>(type);
    observe_op(name, inputs, attributes, outputs);
    show_to_shadow(name, inputs, attributes, outputs);
  });
  return nb::none();
}

void introduce(nb::handle tensor) {
  Tensors one;
  if (!one.add(tensor) || one.empty()) return;
  if (!one.has_floats() || !check(one[0].view, {.threads = 1}).has_non_finite()) {
    if (Values::instance().holds_origins()) forget_past(one[0]);
    return;
  }
  const uint32_t stack = stack_here().id;
  const ReleasedGil release;
  Values::instance().introduce(stack, one[0]);
}

nb::object value_of(nb::handle tensor) {
  Tensors one;
  if (!one.add(tensor)) note_other_device();
  if (one.empty()) return nb::none();
  one.find_origins_of_copies();
  nb::object owner = nb::borrow(tensor);
  if (!one.copies.empty()) {
    const nb::capsule copy(one.copies[0].release(), [](void* held) noexcept { DeleteTensor()(held); });
    owner = nb::make_tuple(tensor, copy);
  }
  return nb::cast(new HeldValue(one[0], owner), nb::rv_policy::take_ownership);
}

// Whether it is worth checking on its own device: an array of floats on a GPU.
bool is_array_on_gpu(nb::handle tensor) {
  if (!api.is_eager_tensor(tensor.ptr())) return false;
  void* handle = api.handle_of(tensor.ptr());
  if (!can_be_summarised(tf::dtype_of(api.TFE_TensorHandleDataType(handle)))) return false;
  const char* device = api.TFE_TensorHandleBackingDeviceName(handle, status());
  if (has_failed() || !can_be_probed(device) || is_host(device)) return false;
  const int rank = api.TFE_TensorHandleNumDims(handle, status());
  return !has_failed() && rank > 0;
}

nb::object call_gradient(nb::handle gradient, nb::handle attributes, const nb::tuple& arguments) {
  const auto forward = forward_ops.find(attributes.ptr());
  Forward outer =
      std::exchange(thread.derivative_of, forward != forward_ops.end() ? forward->second : Forward{});
  const std::unique_ptr<Forward, void (*)(Forward*)> leave(
      &outer, [](Forward* last) { thread.derivative_of = *last; });
  return gradient(*arguments);
}

}  // namespace

void bind_tensorflow_eager(nb::module_& module) {
  using namespace nb::literals;
  module.def("use_eager_callbacks", [](nb::object stack, nb::object variable, nb::object read) {
    callbacks = {std::move(stack), std::move(variable), std::move(read)};
    known_stacks.clear();
    writes_parameter.clear();
  });
  module.def("op_callback", op_callback, "op_type"_a, "inputs"_a, "attrs"_a.none(), "outputs"_a.none(),
             "op_name"_a.none() = nb::none(), "graph"_a.none() = nb::none());
  module.def(
      "use_shadow",
      [](nb::object callback) {
        ops_to_rest = callback.is_none() ? INFINITY : 0;
        shadow_op = std::move(callback);
      },
      "callback"_a.none());
  module.def("rest_shadow", [](double ops) { ops_to_rest += ops - std::min(ops_to_rest, 0.0); });
  module.def("shadow_rests", shadow_rests);
  module.def("introduce", [](nb::handle tensor) { never_throw([&] { introduce(tensor); }); });
  module.def("value_of", value_of, "tensor"_a.none());
  module.def("is_array_on_gpu", is_array_on_gpu, "tensor"_a.none());
  module.attr("SUMMARY_MODE") = kReduceInfNanThreeSlots;
  module.def("stack_here", [] { return stack_here().id; });
  module.def("call_gradient", call_gradient, "gradient"_a, "attributes"_a.none(), "arguments"_a);
  module.def("count_pauses", [](int change) { return thread.pauses += change; });
  module.def("count_backward_passes", [](int change) { return thread.backward_passes += change; });
  module.def("follow", [](OpSite site, nb::handle inputs, nb::handle outputs, Shape iteration) {
    site.place.iteration = std::move(iteration);
    if (site.type->kind == OpType::kConstant || site.type->kind == OpType::kIgnored)
      forget_past_of_results(inputs, outputs);
    follow_tensors(site, inputs, outputs, false);
  });
}

}  // namespace whynan::python
