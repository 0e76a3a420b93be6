#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "whynan/formats/tensorboard/event_file.h"
#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/formats/tfdbg/v2_writer.h"

// A record crosses as a tuple, in the order of the fields of its Python class.
namespace whynan::python {
namespace {

namespace nb = nanobind;
using Path = std::filesystem::path;
using Texts = std::vector<std::string>;
using Ids = std::vector<int64_t>;
using namespace tfdbg;

nb::list texts(const auto& items) {
  nb::list list;
  for (const auto& item : items) list.append(text(item));
  return list;
}

std::vector<std::string_view> views(const Texts& items) { return {items.begin(), items.end()}; }

// What a reader hands over may borrow from its file, so `convert` has to copy it at once.
nb::object converted(const nb::callable& convert, const tf::Tensor& tensor) {
  return convert(nb::cast(&tensor, nb::rv_policy::reference));
}

nb::tuple read_events(const Path& file, const nb::callable& convert) {
  nb::list events;
  const auto damage = summary::read_events(file, [&](const tf::Event& event,
                                                     const std::vector<tf::SummaryValue>& values) {
    nb::list listed;
    for (const tf::SummaryValue& value : values) {
      const auto& h = value.histogram;
      const nb::object histogram =
          h ? nb::object(nb::make_tuple(h->min, h->max, h->count, h->sum, h->sum_squares, h->bucket_limits,
                                        h->buckets))
            : nb::none();
      listed.append(nb::make_tuple(text(value.tag), text(value.plugin_name), value.simple_value,
                                   value.tensor ? converted(convert, *value.tensor) : nb::none(), histogram));
    }
    events.append(nb::make_tuple(event.wall_time, event.step, text(event.file_version),
                                 nb::bytes(event.graph_def.data(), event.graph_def.size()), listed));
  });
  return nb::make_tuple(events, damage ? texts(Texts{damage->message}) : nb::list());
}

nb::tuple read_v1(const Path& root, const nb::callable& convert) {
  V1Dump dump = read_v1_dump(root);
  nb::list runs;
  for (const CoreMetadata& run : dump.runs) {
    runs.append(nb::make_tuple(run.global_step, run.session_run_index, run.executor_step_index,
                               run.input_names, run.output_names, run.target_nodes));
  }
  nb::list graphs;
  for (const DumpedGraph& graph : dump.graphs)
    graphs.append(
        nb::make_tuple(text(graph.device), nb::bytes(graph.graph_def.data(), graph.graph_def.size())));
  nb::list tensors;
  for (const DumpedTensor& dumped : dump.tensors) {
    try {
      dumped.read([&](const tf::Tensor& tensor) {
        const WatchKey& key = dumped.key;
        tensors.append(nb::make_tuple(text(key.device), text(key.node), key.slot, text(key.debug_op),
                                      dumped.time, converted(convert, tensor)));
      });
    } catch (const Error& error) {
      dump.damage.push_back({error.what()});
    }
  }
  nb::list problems;
  for (const Damage& damage : dump.damage) problems.append(text(damage.message));
  return nb::make_tuple(runs, graphs, tensors, problems);
}

nb::tuple read_set(const FileSet& set, const nb::callable& convert) {
  V2Reader reader(set);
  nb::list sources, frames, devices, graphs, ops, executions, traces, problems;
  for (const SourceFile& file : reader.source_files)
    sources.append(nb::make_tuple(text(file.path), texts(file.lines), text(file.host)));
  for (const StackFrame& frame : reader.stack_frames)
    frames.append(nb::make_tuple(text(frame.id), frame.file_index, frame.line, text(frame.function)));
  for (const DebuggedDevice& device : reader.devices)
    devices.append(nb::make_tuple(text(device.name), device.id));
  for (const DebuggedGraph& graph : reader.graphs)
    graphs.append(nb::make_tuple(text(graph.id), text(graph.name), text(graph.outer_id)));
  for (GraphOp op; reader.next(op);) {
    ops.append(nb::make_tuple(text(op.graph_id), text(op.type), text(op.name), texts(op.inputs),
                              op.output_ids, texts(op.frame_ids), text(op.graph_name)));
  }
  for (Execution run; reader.next(run);) {
    nb::list tensors;
    for (const tf::Tensor& tensor : run.tensors) tensors.append(converted(convert, tensor));
    executions.append(nb::make_tuple(text(run.type), run.input_ids, run.output_ids,
                                     static_cast<int32_t>(run.mode), tensors, texts(run.frame_ids),
                                     text(run.graph_id), run.output_device_ids));
  }
  for (GraphTrace trace; reader.next(trace);) {
    traces.append(nb::make_tuple(text(trace.graph_id), text(trace.op_name), trace.slot,
                                 static_cast<int32_t>(trace.mode), converted(convert, trace.tensor),
                                 text(trace.device)));
  }
  for (size_t file = 0; file < kSuffixes.size(); ++file) {
    if (const auto& damage = reader.damage(static_cast<SetFile>(file)))
      problems.append(text(damage->message));
  }
  return nb::make_tuple(text(set.metadata.run_id), sources, frames, devices, graphs, ops, executions, traces,
                        problems);
}

void bind_v2_writer(nb::module_& module) {
  const auto now = tf::seconds_since_1970;
  nb::class_<V2Writer>(module, "V2Writer")
      .def_static("shared", &V2Writer::shared)
      .def_static("close_shared", &V2Writer::close_shared)
      .def("flush", &V2Writer::flush)
      .def("add_source_file",
           [=](V2Writer& self, std::string path, Texts lines, const std::string& host) {
             self.add(encode(SourceFile{now(), std::move(path), host.empty() ? tf::host_name() : host,
                                        std::move(lines)}));
           })
      .def("add_stack_frame",
           [=](V2Writer& self, std::string id, int64_t file_index, int64_t line, std::string function) {
             self.add(encode(StackFrame{now(), std::move(id), file_index, line, std::move(function)}));
           })
      .def("add_device",
           [=](V2Writer& self, std::string name, int64_t id) {
             self.add(encode(DebuggedDevice{now(), std::move(name), id}));
           })
      .def("add_graph",
           [=](V2Writer& self, std::string id, std::string name, std::string outer_id) {
             self.add(encode(DebuggedGraph{now(), std::move(id), std::move(name), std::move(outer_id)}));
           })
      .def("add_graph_op",
           [=](V2Writer& self, std::string_view graph_id, std::string_view type, std::string_view name,
               const Texts& inputs, Ids output_ids, const Texts& frame_ids, std::string_view graph_name) {
             self.add(encode(GraphOp{now(), type, name, graph_name, graph_id, "", views(inputs),
                                     std::move(output_ids), tf::host_name(), views(frame_ids)}));
           })
      .def("add_execution",
           [=](V2Writer& self, std::string_view type, Ids input_ids, Ids output_ids, int32_t mode,
               std::vector<tf::Tensor> tensors, const Texts& frame_ids, std::string_view graph_id,
               Ids device_ids) {
             self.add(encode(Execution{now(), type, graph_id, std::move(input_ids), std::move(output_ids),
                                       std::move(device_ids), Mode{mode}, std::move(tensors), tf::host_name(),
                                       views(frame_ids)}));
           })
      .def("add_trace", [=](V2Writer& self, std::string_view graph_id, std::string_view op_name, int64_t slot,
                            int32_t mode, const tf::Tensor& tensor, std::string_view device) {
        self.add(encode(GraphTrace{now(), graph_id, op_name, slot, Mode{mode}, tensor, device}));
      });
}

int64_t microseconds_now() { return static_cast<int64_t>(tf::seconds_since_1970() * 1e6); }

}  // namespace

void bind_dump_files(nb::module_& module) {
  using summary::EventWriter;
  nb::class_<EventWriter>(module, "EventWriter")
      .def(nb::init<Path>())
      .def_prop_ro("path", &EventWriter::path)
      .def("add", [](EventWriter& self, double wall_time, int64_t step, const nb::bytes& summary,
                     const nb::bytes& graph_def) {
        const std::string_view values(summary.c_str(), summary.size());
        tf::decode_summary(values);  // or TensorBoard would stop reading the file there
        self.add({.wall_time = wall_time,
                  .step = step,
                  .graph_def = {graph_def.c_str(), graph_def.size()},
                  .summary = values});
        self.flush();
      });
  module.def("read_events", read_events);

  module.def("read_v1", read_v1);
  module.def("dump_graph", [](const Path& root, std::string_view device, const nb::bytes& graph_def) {
    return dump_graph(root, device, {graph_def.c_str(), graph_def.size()}, microseconds_now());
  });
  module.def("dump_core_metadata", [](const Path& root, int64_t step, int64_t run, int64_t executor_step,
                                      Texts inputs, Texts outputs, Texts targets) {
    return dump_core_metadata(root, {step, run, executor_step, std::move(inputs), std::move(outputs),
                                     std::move(targets), microseconds_now()});
  });

  module.def("read_v2", [](const Path& path, const nb::callable& convert) {
    nb::list sets;
    for (const FileSet& set : find_file_sets(path)) sets.append(read_set(set, convert));
    return sets;
  });
  bind_v2_writer(module);
}

}  // namespace whynan::python
