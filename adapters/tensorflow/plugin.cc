#include "plugin.h"

#include <cstring>

#include "c_api.h"
#include "chains.h"
#include "kernel.h"
#include "probes.h"
#include "restore.h"
#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan::tf_adapter {
namespace {

Describe describe = nullptr;

std::string with_probes(std::string_view graph_def, bool is_last_round) {
  // TensorFlow optimises in two rounds, but stops at a graph this small.
  constexpr size_t kLeastNodes = 4;
  size_t nodes = 0;
  bool has_probes = false;
  wire::for_each(graph_def, 1, [&](std::string_view node) {
    ++nodes;
    has_probes = has_probes || wire::payload_of(node, 2) == kProbeOp;
  });
  if (nodes == 0 || has_probes || (!is_last_round && nodes >= kLeastNodes)) return "";
  const std::string apart = with_chains_apart(graph_def);
  if (!apart.empty()) graph_def = apart;
  graph::Graph graph = tf::read_graph_def(graph_def);
  std::optional<Request> request = describe(graph.bodies[0]);
  if (!request) return "";
  const size_t own_nodes = graph.bodies[0].nodes.size();
  const Request::Dropped dropped = std::move(request->dropped);
  const std::string restored = dropped.empty() ? "" : with_dropped_ops(graph_def, graph.bodies[0], dropped);
  if (!restored.empty()) {
    graph_def = restored;
    graph = tf::read_graph_def(graph_def);
  }
  const std::unique_ptr<Buffer, void (*)(Buffer*)> ops(api.TF_GetAllOpList(), api.TF_DeleteBuffer);
  const std::string_view op_list(static_cast<const char*>(ops->data), ops->length);
  tf::learn_ops(graph, {&op_list, 1});
  read_restored_ops(graph.bodies[0], own_nodes, dropped);
  add_probes(graph, std::move(*request), wire::payload_of(graph_def, 4), enrol);
  bypass_restored_ops(graph.bodies[0], own_nodes, dropped);
  Pieces probed;
  tf::write_graph_def(graph_def, graph, probed);
  return probed.joined();
}

void optimize(void* rounds, const Buffer* graph, const void*, Buffer* optimized, void*) {
  std::string probed;
  std::string_view result(static_cast<const char*>(graph->data), graph->length);
  try {
    if (Recorder::instance().is_recording()) probed = with_probes(result, ++*static_cast<int*>(rounds) > 1);
  } catch (const std::exception& error) {
    note_failure(error.what());
  }
  if (!probed.empty()) result = probed;
  char* copy = new char[result.size()];
  std::memcpy(copy, result.data(), result.size());
  *optimized = {copy, result.size(), [](void* data, size_t) { delete[] static_cast<char*>(data); }};
}

}  // namespace

void describe_graphs_with(Describe given) { describe = given; }

}  // namespace whynan::tf_adapter

// TensorFlow looks for this in a library that is loaded as a plug-in.
extern "C" [[gnu::visibility("default")]] void TF_InitGraph(
    whynan::tf_adapter::GraphRegistration* registration, void*) {
  // It runs only on graphs that have a node on that kind of device, so it is loaded once for each kind.
  static int loads = 0;
  registration->device_type = loads++ == 0 ? "CPU" : "GPU";
  registration->optimizer->create = []() -> void* { return new int(0); };
  registration->optimizer->optimize = whynan::tf_adapter::optimize;
  registration->optimizer->destroy = [](void* rounds) { delete static_cast<int*>(rounds); };
}
