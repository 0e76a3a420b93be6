#include "plugin.h"

#include <cstring>
#include <deque>

#include "c_api.h"
#include "whynan/formats/tf_graph/attributes.h"
#include "whynan/formats/tf_graph/tf_graph.h"

namespace whynan::tf_adapter {
namespace {

Host host;
std::mutex probes_mutex;
// A graph may be loaded again at any time, so these last.
std::deque<Probe>& probes = *new std::deque<Probe>;

int64_t enrol(Probe probe) {
  const std::lock_guard lock(probes_mutex);
  probes.push_back(std::move(probe));
  return std::ssize(probes) - 1;
}

// The inputs of one run of a probe, each fetched when it is first needed.
class Inputs {
 public:
  Inputs(const Probe& probe, void* context) : probe_(probe), context_(context), slots_(probe.types.size()) {}
  Inputs(const Inputs&) = delete;
  Inputs& operator=(const Inputs&) = delete;
  ~Inputs() {
    for (const Slot& slot : slots_) {
      if (slot.tensor != nullptr) api.TF_DeleteTensor(slot.tensor);
    }
  }

  void append(std::span<const int32_t> places, std::vector<Value>& values) {
    for (const int32_t place : places) values.push_back(at(place));
  }

  // So that their next use needs no search.
  void remember(std::span<const int32_t> places, std::span<Value> values) {
    for (size_t index = 0; index < places.size(); ++index)
      slots_[places[index]].value.storage = std::move(values[index].storage);
  }

 private:
  struct Slot {
    void* tensor = nullptr;
    Shape shape;
    Value value;
  };

  const Value& at(int32_t place) {
    Slot& slot = slots_[place];
    if (slot.tensor != nullptr) return slot.value;
    api.TF_GetInput(context_, place, &slot.tensor, status());
    if (has_failed()) throw Error("a probe's input cannot be read");
    slot.shape.resize(api.TF_NumDims(slot.tensor));
    for (int axis = 0; axis < std::ssize(slot.shape); ++axis)
      slot.shape[axis] = api.TF_Dim(slot.tensor, axis);
    const void* data = api.TF_TensorData(slot.tensor);
    if (data == nullptr && element_count(slot.shape) != 0) slot.shape = {0};  // an output that was not filled
    return slot.value = {{data, probe_.types[place].dtype, slot.shape}, data};
  }

  const Probe& probe_;
  void* context_;
  std::vector<Slot> slots_;
};

void run_probe(const Probe& probe, void* context) {
  Inputs given(probe, context);
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  Place in_loop;
  for (const Probe::Step& step : probe.steps) {
    const OpSite& site = step.site;
    if (site.is_idle_when_finite() && !Values::instance().holds_origins()) continue;
    inputs.clear();
    outputs.clear();
    given.append(step.inputs, inputs);
    given.append(step.outputs, outputs);
    given.append(step.variables_after, outputs);
    if (!site.function.empty()) {
      host.replay(site, inputs, outputs);
      continue;
    }
    if (probe.is_in_loop) {
      in_loop = site.place;
      in_loop.iteration = {api.TF_GetIterId(context)};
    }
    follow(site, probe.is_in_loop ? in_loop : site.place, inputs, outputs);
    given.remember(step.inputs, inputs);
    given.remember(step.outputs, outputs);
  }
}

void* create_kernel(void* construction) {
  int64_t number = -1;
  api.TF_OpKernelConstruction_GetAttrInt64(construction, "probe", &number, status());
  const std::lock_guard lock(probes_mutex);
  return has_failed() || number < 0 || number >= std::ssize(probes) ? nullptr : &probes[number];
}

void run_kernel(void* probe, void* context) try {
  if (probe != nullptr && Recorder::instance().is_recording())
    run_probe(*static_cast<Probe*>(probe), context);
} catch (const std::exception& error) {
  note_failure(error.what());
}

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
  graph::Graph graph = tf::read_graph_def(graph_def);
  const std::optional<Request> request = host.describe(graph.bodies[0]);
  if (!request) return "";
  const std::unique_ptr<Buffer, void (*)(Buffer*)> ops(api.TF_GetAllOpList(), api.TF_DeleteBuffer);
  const std::string_view op_list(static_cast<const char*>(ops->data), ops->length);
  tf::learn_ops(graph, {&op_list, 1});
  add_probes(graph, *request, enrol);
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

void register_probe(Host given) {
  host = given;
  void* op = api.TF_NewOpDefinitionBuilder(kProbeOp);
  api.TF_OpDefinitionBuilderAddInput(op, "values: T");
  api.TF_OpDefinitionBuilderAddAttr(op, "T: list(type) >= 0");
  api.TF_OpDefinitionBuilderAddAttr(op, "probe: int");
  api.TF_OpDefinitionBuilderSetIsStateful(op, true);
  api.TF_OpDefinitionBuilderSetShapeInferenceFunction(op, [](void*, void*) {});
  api.TF_RegisterOpDefinition(op, status());
  if (has_failed()) throw Error("its probe op was refused");
  api.TF_RegisterKernelBuilder(
      kProbeOp, api.TF_NewKernelBuilder(kProbeOp, "CPU", create_kernel, run_kernel, [](void*) {}), status());
  if (has_failed()) throw Error("its probe kernel was refused");
}

}  // namespace whynan::tf_adapter

// TensorFlow looks for this in a library that is loaded as a plug-in.
extern "C" [[gnu::visibility("default")]] void TF_InitGraph(
    whynan::tf_adapter::GraphRegistration* registration, void*) {
  registration->device_type = "CPU";
  registration->optimizer->create = []() -> void* { return new int(0); };
  registration->optimizer->optimize = whynan::tf_adapter::optimize;
  registration->optimizer->destroy = [](void* rounds) { delete static_cast<int*>(rounds); };
}
