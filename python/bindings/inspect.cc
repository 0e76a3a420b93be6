#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "whynan/inspect/selection.h"

// A record crosses as a tuple, in the order of the fields of its Python class.
namespace whynan::python {
namespace {

namespace nb = nanobind;
using namespace inspect;

nb::object text_or_none(std::string_view bytes) { return bytes.empty() ? nb::none() : text(bytes); }

nb::list notes(const Recording& recording) {
  nb::list list;
  for (const std::string& note : recording.notes()) list.append(text(note));
  return list;
}

nb::list errors_by_module(const Recording& recording) {
  nb::list rows;
  for (const ModuleError& module : recording.module_errors())
    rows.append(nb::make_tuple(text(module.name), name_of(module.phase), module.error));
  return rows;
}

nb::list node_names(const Recording& recording, const std::string& regex) {
  const Pattern pattern(regex);
  const NodeGraph& graph = recording.graph();
  nb::list names;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (pattern.matches(graph[id].name)) names.append(text(graph[id].name));
  }
  return names;
}

nb::tuple node(const Recording& recording, std::string_view name) {
  const Node& found = recording.graph()[recording.graph().find(name)];
  nb::list frames;
  if (found.stack != nullptr) {
    for (const Frame& frame : found.stack->frames)
      frames.append(nb::make_tuple(text(frame.file), frame.line, text(frame.function), text(frame.source)));
  }
  return nb::make_tuple(text(found.name), text_or_none(found.op), text_or_none(found.device), frames);
}

nb::list links(Recording& recording, std::string_view name, bool upstream, int depth, bool control) {
  const NodeGraph& graph = recording.wired_graph();
  nb::list rows;
  for (const Link& link :
       graph.tree(graph.find(name), upstream ? Direction::kInputs : Direction::kConsumers, depth, control)) {
    rows.append(nb::make_tuple(link.node == kUnrecorded ? nb::none() : text(graph[link.node].name), link.slot,
                               link.control, link.depth));
  }
  return rows;
}

nb::list tensors(Recording& recording, const Selection& selection, size_t limit) {
  Selector selector(recording, selection);
  nb::list rows;
  recording.stream(
      [&](const Entry& entry) {
        return rows.size() >= limit ? Want::kStop : selector.admits(entry) ? Want::kRead : Want::kSkip;
      },
      [&](const Entry& entry, const Contents& contents) {
        const Summary& s = contents.summary;
        if (selector.passes_filter(s) != true) return;
        rows.append(nb::make_tuple(entry.number, text(recording.graph()[entry.node].name), entry.slot,
                                   text_or_none(entry.debug_op), text_or_none(entry.device), entry.step,
                                   entry.run, entry.time, entry.has_elements && s.note.empty(),
                                   text_or_none(s.dtype),
                                   s.shape ? nb::object(nb::tuple(nb::cast(*s.shape))) : nb::none(),
                                   s.has_inf_or_nan, s.count, s.nan, s.neg_inf, s.pos_inf, s.negative, s.zero,
                                   s.positive, s.largest, s.min, s.max, s.mean, s.deviation));
      });
  return rows;
}

// A tensor borrows from its file, so `convert` has to copy it at once.
nb::list values(Recording& recording, const Selection& selection, const nb::callable& convert) {
  nb::list arrays;
  read_values(recording, selection, [&](const tf::Tensor& tensor) {
    arrays.append(convert(nb::cast(&tensor, nb::rv_policy::reference)));
  });
  return arrays;
}

}  // namespace

void bind_inspect(nb::module_& module) {
  using Number = std::optional<int64_t>;
  nb::class_<Selection>(module, "Selection")
      .def(nb::init<std::optional<std::string>, std::optional<int>, std::string, Number, Number, std::string,
                    std::string>(),
           nb::arg("node").none(), nb::arg("slot").none(), nb::arg("debug_op"), nb::arg("step").none(),
           nb::arg("run").none(), nb::arg("pattern") = "", nb::arg("filter") = "");
  nb::class_<Recording>(module, "Recording")
      .def_static("open", open_recording)
      .def_prop_ro("kind", &Recording::kind)
      .def("notes", notes)
      .def("check_order", [](Recording& recording) { recording.check_order(); })
      .def("module_errors", errors_by_module)
      .def("node_names", node_names)
      .def("node", node)
      .def("links", links)
      .def("tensors", tensors)
      .def("values", values);
}

}  // namespace whynan::python
