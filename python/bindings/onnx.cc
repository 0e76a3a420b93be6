#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"
#include "whynan/base/thresholds.h"
#include "whynan/formats/onnx/one_node.h"
#include "whynan/formats/onnx/probed_model.h"
#include "whynan/health/scan.h"
#include "whynan/record/recorder.h"

namespace whynan::python {
namespace nb = nanobind;
namespace {

using onnx::Plan;
using onnx::Step;
using onnx::Stored;
using onnx::Survey;

class Buffer {
 public:
  Buffer(PyObject* exporter, int flags) : is_held_(PyObject_GetBuffer(exporter, &view_, flags) == 0) {
    if (!is_held_) PyErr_Clear();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (is_held_) PyBuffer_Release(&view_);
  }

  [[nodiscard]] std::string_view bytes() const {
    return is_held_ ? std::string_view(static_cast<const char*>(view_.buf), view_.len) : "";
  }
  [[nodiscard]] std::string_view format() const {
    return is_held_ && view_.format != nullptr ? view_.format : "";
  }

 private:
  Py_buffer view_{};
  bool is_held_;
};

struct HeldProgram {
  explicit HeldProgram(nb::handle model) : buffer(model.ptr(), PyBUF_SIMPLE), program(buffer.bytes()) {}

  Buffer buffer;
  onnx::Program program;
};

bool is_finite_array(PyObject* array) {
  const Buffer buffer(array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
  if (buffer.format().size() != 1) return false;
  const char code = buffer.format()[0];
  if (std::string_view("?bBhHiIlLqQ").find(code) != std::string_view::npos) return true;
  if (code != 'e' && code != 'f' && code != 'd') return false;
  const DType dtype = code == 'f' ? DType::kFloat32 : code == 'e' ? DType::kFloat16 : DType::kFloat64;
  const int64_t count = std::ssize(buffer.bytes()) / info(dtype).size;
  return !check({buffer.bytes().data(), dtype, {&count, 1}}, {.threads = 1}).has_non_finite();
}

// The whole cost of a healthy run. False also for anything but plain arrays, which Python then looks at.
bool run_passes(const nb::list& outputs, int64_t nodes) {
  for (const nb::handle output : outputs) {
    if (!is_finite_array(output.ptr())) return false;
  }
  const ReleasedGil release;
  Recorder::instance().count_ops(nodes);
  return true;
}

// The largest finite magnitude in any of them, and whether all are finite.
std::pair<double, bool> size_of(Held values) {
  std::pair size(0.0, true);
  for (const HeldValue* held : values) {
    const TensorView& view = held->value.view;
    const Health health = is_inexact(view.dtype) ? check(view, {.threads = 1}) : Health{};
    size = {std::max(size.first, health.largest), size.second && !health.has_non_finite()};
  }
  return size;
}

Survey survey_of(const HeldProgram& held, const nb::callable& read) {
  std::optional<Buffer> last;
  return onnx::survey(held.program, [&](std::string_view name, const Stored& stored) {
    last.reset();
    const nb::object data = read(name, stored);
    if (data.is_none()) return std::optional<std::string_view>();
    return std::optional(last.emplace(data.ptr(), PyBUF_SIMPLE).bytes());
  });
}

// Appends to the file at `path`, which is empty.
onnx::AddedOutputs write_probed(const HeldProgram& held, const Survey& survey,
                                const std::vector<std::string>& outputs, const std::string& path) {
  return onnx::write_probed_model(held.program.model, outputs, survey.measures,
                                  [&](const Pieces& model) { model.append_to(path, MappedFile(path)); });
}

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

void bind_plan(nb::module_& module) {
  nb::class_<Stored>(module, "Stored")
      .def_prop_ro("type", [](const Stored& stored) { return onnx::tensor_type_name(stored.type); })
      .def_ro("shape", &Stored::shape)
      .def_ro("is_raw", &Stored::is_raw)
      .def_ro("file", &Stored::file)
      .def_ro("offset", &Stored::offset)
      .def_ro("length", &Stored::length)
      .def("model", [](const Stored& stored, const nb::bytes& data) {
        return as_bytes(onnx::constant_model(stored, {data.c_str(), data.size()}));
      });
  nb::enum_<Step::Kind>(module, "StepKind")
      .value("IF", Step::Kind::kIf)
      .value("LOOP", Step::Kind::kLoop)
      .value("SCAN", Step::Kind::kScan)
      .value("CALL", Step::Kind::kCall)
      .value("NODE", Step::Kind::kNode);
  nb::class_<Step>(module, "Step")
      .def_ro("kind", &Step::kind)
      .def_ro("name", &Step::name)
      .def_ro("op_type", &Step::op_type)
      .def_ro("inputs", &Step::inputs)
      .def_ro("outputs", &Step::outputs)
      .def_ro("captures", &Step::captures)
      .def_ro("last_uses", &Step::last_uses)
      .def_ro("bodies", &Step::bodies)
      .def("integers", &Step::integers)
      .def("non_finite_fill", &Step::non_finite_fill)
      .def("normalised_inputs", onnx::normalised_inputs)
      .def("is_opaque", onnx::is_opaque)
      .def("model_inputs", onnx::one_node_inputs);
  nb::class_<Plan>(module, "Plan")
      .def_ro("inputs", &Plan::inputs)
      .def_ro("outputs", &Plan::outputs)
      .def_ro("stored", &Plan::stored)
      .def_ro("steps", &Plan::steps);
}

}  // namespace

void bind_onnx(nb::module_& module) {
  bind_plan(module);
  nb::class_<Survey>(module, "Survey")
      .def_ro("outputs", &Survey::outputs)
      .def_ro("sized_outputs", &Survey::sized_outputs)
      .def_prop_ro("has_measures", [](const Survey& survey) { return !survey.measures.empty(); })
      .def_ro("feeds", &Survey::feeds)
      .def_ro("limit", &Survey::limit)
      .def_ro("rests_on_weights", &Survey::rests_on_weights)
      .def_ro("lacks_probes", &Survey::lacks_probes)
      .def_ro("squares_float16", &Survey::squares_float16)
      .def_ro("has_float16", &Survey::has_float16)
      .def_ro("is_random", &Survey::is_random)
      .def_ro("nodes", &Survey::nodes);
  nb::class_<onnx::AddedOutputs>(module, "AddedOutputs")
      .def_ro("names", &onnx::AddedOutputs::names)
      .def_ro("sized", &onnx::AddedOutputs::sized)
      .def_ro("has_every_measure", &onnx::AddedOutputs::has_every_measure);
  nb::class_<HeldProgram>(module, "Program")
      .def(nb::init<nb::handle>())
      .def_prop_ro("main", [](const HeldProgram& held) -> const Plan& { return held.program.main; })
      .def_prop_ro("data_files", [](const HeldProgram& held) { return held.program.data_files; })
      .def("survey", survey_of, nb::keep_alive<0, 1>())
      .def("write_probed", write_probed)
      .def("one_node_model",
           [](const HeldProgram& held, const Step& step, const std::vector<std::string>& types) {
             return as_bytes(onnx::one_node_model(held.program, step, types));
           });
  module.def("relocate_onnx_data",
             [](const nb::bytes& model, const std::map<std::string, std::string, std::less<>>& locations) {
               return as_bytes(onnx::relocated({model.c_str(), model.size()}, locations));
             });
  module.attr("SAFE_TO_SQUARE") = threshold::kSafeToSquare;
  module.def("size_of", size_of, NoGil());
  module.def("run_passes", run_passes);
}

}  // namespace whynan::python
