#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "birth_frames.h"
#include "no_gil.h"
#include "owned_operand.h"
#include "whynan/analysis/history/history.h"
#include "whynan/base/error.h"
#include "whynan/blame/policy.h"
#include "whynan/record/live_findings.h"
#include "whynan/record/operand_list.h"
#include "whynan/record/settings.h"
#include "whynan/record/unwritten.h"
#include "whynan/report/html.h"
#include "whynan/report/json.h"
#include "whynan/report/terminal.h"
#include "whynan/trace/run_folder.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

// A WhynanCall, for an adapter that is written in Python.
struct OwnedCall {
  WhynanCall raw{};
  nb::object inputs;
  nb::object outputs = nb::list();
  nb::object rerun = nb::none();
  nb::object to_python = nb::none();
  std::string spelling;
  std::exception_ptr raised;  // by `to_python`: a Ctrl-C, which belongs to the program

  template <class Send>
  void send(Send to) {
    const auto raw_inputs = raw_operands(nb::cast<std::vector<OwnedOperand*>>(inputs));
    const auto raw_outputs = raw_operands(nb::cast<std::vector<OwnedOperand*>>(outputs));
    raw.inputs = raw_inputs.data();
    raw.input_count = raw_inputs.size();
    raw.outputs = raw_outputs.data();
    raw.output_count = raw_outputs.size();
    raw.context = this;
    raw.rerun = rerun.is_none() ? nullptr : call_rerun;
    raw.to_python = to_python.is_none() ? nullptr : call_to_python;
    const ReleasedGil release;
    to(&raw);
    if (raised) std::rethrow_exception(std::exchange(raised, nullptr));
  }

  static const char* call_to_python(void* context) {
    const nb::gil_scoped_acquire acquire;
    auto& call = *static_cast<OwnedCall*>(context);
    try {
      call.spelling = nb::cast<std::string>(call.to_python());
    } catch (const nb::python_error&) {
      call.raised = std::current_exception();
    }
    return call.spelling.empty() ? nullptr : call.spelling.c_str();
  }

  static bool call_rerun(void* context, double* const* stand_ins, size_t output, double* result,
                         size_t count) {
    const nb::gil_scoped_acquire acquire;
    const auto& call = *static_cast<OwnedCall*>(context);
    nb::list addresses;
    for (size_t index = 0; index < call.raw.input_count; ++index)
      addresses.append(reinterpret_cast<uintptr_t>(stand_ins[index]));
    return nb::cast<bool>(call.rerun(addresses, output, reinterpret_cast<uintptr_t>(result), count));
  }
};

struct HeldHandle {
  std::shared_ptr<HeldTensors> tensors;
};

// Of a storage, up to and including the tensor's last. No stride is negative.
int64_t elements_reached(int64_t offset, const Shape& shape, const Shape& strides) {
  const int64_t count = element_count(shape);
  if (count == 0) return 0;
  if (strides.empty()) return offset + count;
  for (size_t axis = 0; axis < shape.size(); ++axis) offset += (shape[axis] - 1) * strides[axis];
  return offset + 1;
}

void bind_operands(nb::module_& module) {
  nb::class_<TrackedStorage>(module, "Storage")
      .def(nb::init<>())
      .def_prop_ro("address", [](TrackedStorage& storage) { return reinterpret_cast<uintptr_t>(&storage); });
  module.attr("WRITTEN") = int{kWhynanWritten};
  module.attr("UNREAD") = int{kWhynanUnread};
  module.attr("MAY_KEEP") = int{kWhynanMayKeep};
  module.attr("READ_EARLIER") = int{kWhynanReadEarlier};
  module.attr("DIFFERENTIABLE") = int{kWhynanDifferentiable};
  module.attr("WEIGHT") = int{kWhynanWeight};
  module.def("dtype_named", [](const char* name) { return whynan_api()->dtype_named(name); });
  module.def("host_device", whynan_api()->host_device);
  nb::class_<OwnedOperand>(module, "Operand")
      .def("in_lane", [](OwnedOperand operand, uint32_t lane) { return operand.raw.lane = lane, operand; })
      .def_static("scalar", [](double value) { return OwnedOperand{{.scalar = value}}; })
      .def_static("tensor", [](uintptr_t storage, uintptr_t data, int64_t offset, int64_t storage_bytes,
                               uint8_t dtype, uint8_t flags, uint8_t device, Shape shape, Shape strides) {
        // A program may shrink a storage under its tensors.
        if (elements_reached(offset, shape, strides) * info(DType{dtype}).size > storage_bytes) {
          const ReleasedGil released;
          whynan_api()->unwatched("tensors of an unknown type or layout", false);
          shape = {0};
          strides.clear();
        }
        return OwnedOperand{{.storage = pointer<void>(storage),
                             .data = pointer<void>(data),
                             .offset = offset,
                             .storage_bytes = storage_bytes,
                             .rank = static_cast<int32_t>(shape.size()),
                             .dtype = dtype,
                             .flags = flags,
                             .device = device},
                            std::move(shape),
                            std::move(strides)};
      });
  nb::class_<OwnedCall>(module, "Call")
      .def("__init__",
           [](OwnedCall* call, uintptr_t op, uint32_t stack, nb::list inputs, uint64_t first_new_node,
              uint64_t end_new_node, uint64_t running_node, bool differentiable) {
             new (call) OwnedCall{{.op = pointer<void>(op),
                                   .stack = stack,
                                   .first_new_node = first_new_node,
                                   .end_new_node = end_new_node,
                                   .running_node = running_node,
                                   .differentiable = differentiable},
                                  std::move(inputs)};
           })
      .def("before", [](OwnedCall& call) { call.send(whynan_api()->before); })
      .def(
          "after",
          [](OwnedCall& call, nb::list outputs, nb::object rerun, nb::object to_python) {
            call.outputs = std::move(outputs);
            call.rerun = std::move(rerun);
            call.to_python = std::move(to_python);
            call.send(whynan_api()->after);
          },
          nb::arg("outputs"), nb::arg("rerun").none(), nb::arg("to_python").none() = nb::none())
      .def("exchange",
           [](OwnedCall& call, nb::list outputs, const std::string& group, int64_t rank, int64_t peer,
              int64_t tag) {
             call.outputs = std::move(outputs);
             const WhynanPeers peers{group.c_str(), rank, peer, tag};
             call.send([&](const WhynanCall* raw) { whynan_api()->exchange(raw, &peers); });
           })
      .def("failed",
           [](OwnedCall& call) { call.send([&](const WhynanCall* raw) { whynan_api()->failed(raw); }); });
}

void bind_sites(nb::module_& module) {
  nb::enum_<Role>(module, "Role")
      .value("PLAIN", Role::kPlain)
      .value("ENGINE", Role::kEngine)
      .value("OPTIMIZER", Role::kOptimizer)
      .value("LOADING", Role::kLoading);
  nb::enum_<Runtime>(module, "Runtime")
      .value("TORCH", Runtime::kTorch)
      .value("TENSORFLOW", Runtime::kTensorFlow)
      .value("JAX", Runtime::kJax)
      .value("ONNX", Runtime::kOnnx);
  using FrameFields = std::tuple<std::string, int64_t, std::string, std::string, bool>;
  module.def(
      "define_stack",
      [](const std::vector<FrameFields>& frames, std::string name, Role role,
         const std::array<bool, 7>& source, Runtime runtime) {
        Stack stack{.name = std::move(name),
                    .role = role,
                    .runtime = runtime,
                    .source = std::make_from_tuple<SourceFacts>(source)};
        for (const auto& [file, line, function, source, library] : frames) {
          stack.frames.push_back({file, line, function, source, library});
        }
        return Recorder::instance().define_stack(std::move(stack));
      },
      NoGil());
  module.def("neutral_name", neutral_name);
  module.def("policy_rules", Policy::rule_names);
  module.def("has_op_rule", [](std::string_view name) { return !op_rule(name).names.empty(); });
  module.def(
      "define_op",
      [](const std::string& name, bool elementwise, const std::string& like) {
        return reinterpret_cast<uintptr_t>(&Recorder::instance().define_op(name, elementwise, like));
      },
      nb::arg("name"), nb::arg("elementwise"), nb::arg("like") = "", NoGil());
}

// `given` has the names of Python's arguments, and beats the file of the project at `folder`.
Settings settings_for(const std::map<std::string, std::string>& given,
                      const std::optional<std::filesystem::path>& folder) {
  Choices choices;
  for (const auto& [argument, text] : given) {
    std::string name = argument;
    std::replace(name.begin(), name.end(), '_', '-');
    try {
      check_choice(name, text);
    } catch (const Error& cause) {
      throw Error(argument + ": " + cause.what());
    }
    choices.emplace(name, text);
  }
  if (folder) choices.merge(choices_of_project(*folder));
  return settings_from(choices);
}

void bind_settings(nb::module_& module) {
  nb::class_<Settings>(module, "Settings")
      .def(nb::new_(&settings_for), nb::arg("given"), nb::arg("folder").none())
      .def_static("of_run",
                  [](const Choices& environment) { return settings_from(choices_of_parent(environment)); })
      .def_ro("variables", &Settings::variables)
      .def_ro("level", &Settings::level)
      .def_prop_ro("has_filters", [](const Settings& settings) { return !settings.filters.pass_all(); })
      .def_ro("stop_on_fault", &Settings::stop_on_fault);
}

void bind_hooks(nb::module_& module) {
  nb::enum_<SinkKind>(module, "Sink")
      .value("LOSS", SinkKind::kLoss)
      .value("WEIGHT", SinkKind::kWeight)
      .value("OPTIMIZER_STATE", SinkKind::kOptimizerState)
      .value("BUFFER", SinkKind::kBuffer)
      .value("GRADIENT", SinkKind::kGradient)
      .value("DECISION", SinkKind::kDecision)
      .value("WRONG_ZERO", SinkKind::kWrongZero)
      .value("ESCAPE", SinkKind::kEscape)
      .value("HANDOFF", SinkKind::kHandoff);
  nb::enum_<BirthKind>(module, "Birth")
      .value("OVERFLOW", BirthKind::kOverflow)
      .value("POLE", BirthKind::kPole)
      .value("DOMAIN", BirthKind::kDomain);
  nb::enum_<Level>(module, "Level")
      .value("sentinel", Level::kSentinel)
      .value("ops", Level::kOps)
      .value("full", Level::kFull)
      .value("shadow", Level::kShadow);
  const nb::class_<Recorder::Mark> mark(module, "Mark");
  nb::class_<HeldHandle>(module, "Held").def("__bool__", [](const HeldHandle& held) {
    return !!held.tensors;
  });
  nb::class_<Report>(module, "Report")
      .def_prop_ro("is_fault", [](const Report& report) { return report.verdict == Verdict::kFault; })
      .def("json", to_json)
      .def(
          "html",
          [](Report report, const Recorder::Mark& since) {
            add_own_history(report, since.sequence);
            return to_html(report);
          },
          NoGil())
      .def("text", [](const Report& report) {
        const std::string text = to_terminal(report);
        return nb::bytes(text.data(), text.size());
      });
  nb::class_<LiveFindings>(module, "LiveFindings")
      .def(nb::init<const Recorder::Mark&>(), NoGil())
      .def("take", &LiveFindings::take, NoGil())
      .def("take_rest", &LiveFindings::take_rest);
  nb::class_<Recorder>(module, "Recorder")
      .def(
          "start",
          [](Recorder& recorder, std::filesystem::path folder, std::filesystem::path spill,
             const Settings& settings, int64_t rank, uint64_t parent_sequence) {
            RecordingOptions options{std::move(folder), std::move(spill), settings.level, rank};
            options.max_trace_bytes = settings.max_trace_bytes.value_or(options.max_trace_bytes);
            options.as = settings.as;
            if (parent_sequence != 0) options.parent_sequence = parent_sequence;
            Libraries::instance().use_project_entries(settings.libraries);
            recorder.start(std::move(options), settings.filters);
          },
          NoGil())
      .def("finish", &Recorder::finish, NoGil())
      .def("join_job", &Recorder::join_job, NoGil())
      .def("mark", &Recorder::mark, NoGil())
      .def("report", &Recorder::report, NoGil())
      .def("is_recording", &Recorder::is_recording)
      .def(
          "use_streams",
          [](Recorder& recorder, uintptr_t function) {
            recorder.use_streams(pointer<std::remove_pointer_t<StreamOf>>(function));
          },
          NoGil())
      .def("catch_up", &Recorder::catch_up, NoGil())
      .def("copies_operands", &Recorder::copies_operands)
      .def("defers", &Recorder::defers)
      .def("may_hold_non_finite", &Recorder::may_hold_non_finite)
      .def("holds_unwritten", [](Recorder&) { return !unwritten_memory().is_empty(); })
      .def("forget_unwritten",
           [](Recorder& recorder, uintptr_t storage) {
             const ReleasedGil released;
             recorder.with_journal([&](JournalWriter&, const Moment&) {
               unwritten_memory().forget(pointer<TrackedStorage>(storage));
             });
           })
      .def("suspects_state", &Recorder::suspects_state)
      .def("suspect_skipped_ops", &Recorder::suspect_skipped_ops)
      .def("sink_count", &Recorder::sink_count)
      .def(
          "judge",
          [](Recorder& recorder, SinkKind kind, uint32_t stack, const std::string& op,
             const std::vector<OwnedOperand*>& tensors, const std::vector<std::string>& names) {
            const std::vector<WhynanOperand> raw = raw_operands(tensors);
            OperandList operands;
            return HeldHandle{recorder.judge(kind, stack, op, operands.assign(raw), names)};
          },
          NoGil())
      .def(
          "lend",
          [](Recorder& recorder, uint32_t stack, const std::string& op, OwnedOperand* tensor) {
            const std::vector<WhynanOperand> raw = raw_operands({tensor});
            OperandList operands;
            recorder.lend(stack, op, operands.assign(raw)[0]);
          },
          NoGil())
      .def(
          "judge_again",
          [](Recorder& recorder, const HeldHandle& held, uint32_t stack, const std::string& op) {
            recorder.judge_again(held.tensors, stack, op);
          },
          NoGil())
      .def("sequence", &Recorder::sequence, NoGil())
      .def("outside_error", &Recorder::outside_error, NoGil())
      .def("crashed", &Recorder::crashed, NoGil())
      .def("count_ops", &Recorder::count_ops, NoGil())
      .def("step", &Recorder::step, NoGil())
      .def(
          "scaler_stepped",
          [](Recorder& recorder, int64_t step, const std::vector<OwnedOperand*>& tensors) {
            const std::vector<WhynanOperand> raw = raw_operands(tensors);
            recorder.scaler_stepped(step, OperandList().assign(raw));
          },
          NoGil())
      .def("unwatched", &Recorder::unwatched, NoGil());
  module.attr("recorder") = nb::cast(&Recorder::instance(), nb::rv_policy::reference);
}

}  // namespace

void bind_capture(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_ValueError);
  const nb::exception<WriteError> write_error(module, "WriteError",
                                              nb::make_tuple(error, nb::handle(PyExc_OSError)));
  module.def("create_run_folder", create_run_folder);
  module.attr("api") = nb::capsule(whynan_api());
  bind_operands(module);
  bind_sites(module);
  bind_settings(module);
  bind_hooks(module);
  bind_birth_frames(module);
}

}  // namespace whynan::python
