#include "probes.h"

#include <fmt/core.h>

#include "liveness.h"
#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/tf_graph/attributes.h"

namespace whynan::tf_adapter {
namespace {

using graph::Input;
using graph::Node;
using graph::Type;

// More would keep too many tensors alive.
constexpr size_t kMostSteps = 32;

bool is_float(const Type& type) { return type.kind == Type::kNumber && is_inexact(type.dtype); }

bool is_finite_constant(const Node& node) try {
  tf::Tensor tensor;
  tf::decode(wire::payload_of(tf::attribute_of(node.bytes, "value").value_or(""), 8), tensor);
  return !check(tensor.view(), {.threads = 1}).has_non_finite();
} catch (const std::exception&) {
  return false;
}

// The probes stand beside the graph, and leave its data edges as they are. A probe waits for those of its
// inputs. Where a value leaves its frame or branch no edge can say so, and the graph itself waits.
class Planner {
 public:
  Planner(graph::Graph& graph, const Request& request)
      : graph_(graph),
        body_(graph.bodies[0]),
        request_(request),
        consumers_(body_),
        pending_(body_.nodes.size()) {}

  void run(int64_t (*enrol)(Probe)) {
    std::vector<int64_t> priority;
    for (const OpSite& site : request_.sites) priority.push_back(site.order);
    const std::vector<int32_t> order = running_order(body_, priority);
    liveness_ = liveness_of(body_, order);
    const std::vector<bool> needed = needed_nodes();
    for (const int32_t index : order) {
      if (needed[index]) visit(index);
    }
    for (const int32_t index : order) {
      if (request_.ends.contains(body_.nodes[index].name)) hold_back_end(index);
    }
    for (Segment& segment : segments_) add_node(segment, enrol);
    std::move(added_.begin(), added_.end(), std::back_inserter(body_.nodes));
  }

 private:
  struct Segment {
    std::string_view name;
    std::string_view device;
    Probe probe;
    std::vector<Input> inputs;
    std::set<std::string_view> controls;
    bool is_closed = false;
  };

  // A session's graphs share the kernels of stateful nodes that have the same name.
  std::string_view new_name(std::string_view kind) {
    static std::atomic<uint64_t> count = 0;
    return graph_.keep({kind, graph::kMark, std::to_string(count++)});
  }

  [[nodiscard]] std::vector<bool> needed_nodes() const {
    std::vector<bool> needed(body_.nodes.size(), request_.ends.empty());
    std::vector<int32_t> next;
    for (int32_t index = 0; index < std::ssize(body_.nodes); ++index) {
      if (request_.ends.contains(body_.nodes[index].name)) next.push_back(index);
    }
    while (!next.empty()) {
      const int32_t index = next.back();
      next.pop_back();
      if (needed[index] || request_.fed.contains(body_.nodes[index].name)) continue;
      needed[index] = true;
      for (const Input& input : body_.nodes[index].inputs) next.push_back(input.node);
    }
    return needed;
  }

  [[nodiscard]] Type type_of(const Input& input) const {
    const Node& source = body_.nodes[input.node];
    return input.is_control() || !source.is_known ? Type{} : source.outputs[input.slot].type;
  }

  [[nodiscard]] bool is_read(int32_t index, int32_t slot) const {
    const auto uses = consumers_.of(index);
    return slot == 0 || std::any_of(uses.begin(), uses.end(), [&](graph::Consumers::Use use) {
             return body_.nodes[use.node].inputs[use.input].slot == slot;
           });
  }

  // Of the other inputs, lineage needs a select's condition, and indices that a NaN may have picked.
  [[nodiscard]] bool wants_input(const OpSite& site, const Input& input) const {
    const Type type = type_of(input);
    if (type.kind != Type::kNumber || (type.is_reference && site.type->kind == OpType::kWrites)) return false;
    return is_float(type) || site.place.op->traits.is(op_flag::kElementwise) ||
           request_.sites[input.node].type->op->traits.is(op_flag::kDecides);
  }

  [[nodiscard]] bool is_worth_probing(int32_t index) const {
    const Node& node = body_.nodes[index];
    const OpSite& site = request_.sites[index];
    const bool gives_floats = std::any_of(node.outputs.begin(), node.outputs.end(),
                                          [](const graph::Output& output) { return is_float(output.type); });
    const bool takes_floats = std::any_of(node.inputs.begin(), node.inputs.end(),
                                          [&](const Input& input) { return is_float(type_of(input)); });
    switch (site.type->kind) {
      case OpType::kIgnored:
        return site.is_loss && gives_floats;
      case OpType::kConstant:
        return gives_floats && !is_finite_constant(node);
      case OpType::kComputes:
        return gives_floats || (takes_floats && site.type->judges_inputs());
      default:
        return gives_floats || takes_floats || site.variable.count != Variable::kNothing ||
               !site.function.empty();
    }
  }

  [[nodiscard]] bool is_local(const Node& node) const {
    return node.device.starts_with(request_.host) &&
           node.device.find("/device:CPU:") != std::string_view::npos;
  }

  void visit(int32_t index) {
    const Node& node = body_.nodes[index];
    const OpSite& site = request_.sites[index];
    std::set<size_t>& pending = pending_[index];
    for (const Input& input : node.inputs)
      pending.insert(pending_[input.node].begin(), pending_[input.node].end());
    bool is_probed = is_worth_probing(index);
    if (is_probed && !is_local(node)) {
      Recorder::instance().unwatched("TensorFlow ops on a GPU or on another machine", true);
      is_probed = false;
    }
    // An op that may raise an error must find the probes before it done, and so must one that writes in
    // place.
    const bool raises = site.type->kind == OpType::kAsserts || node.op == "Assert";
    const bool writes_in_place = !node.outputs.empty() && node.outputs[0].type.is_reference;
    const bool comes_first = raises || node.op == "_Retval";
    if (is_probed && comes_first && !has_stricter_controls(index)) add_step(index, false);
    if (is_boundary(node) || comes_first || writes_in_place) wait_for_probes(index);
    if (is_probed && !comes_first) add_step(index, true);
  }

  // If so, a probe of its inputs alone would run where the node does not.
  [[nodiscard]] bool has_stricter_controls(int32_t index) const {
    return liveness_[body_.nodes[index].inputs[0].node].context != liveness_[index].context;
  }

  void wait_for_probes(int32_t index) {
    Node& node = body_.nodes[index];
    for (const size_t segment : std::exchange(pending_[index], {})) {
      segments_[segment].is_closed = true;
      waits_.emplace_back(index, graph_.keep({"^", segments_[segment].name}));
    }
    node.is_edited = true;
  }

  size_t segment_for(int32_t index) {
    const Node& node = body_.nodes[index];
    const auto [last, is_first] = last_segments_.try_emplace({liveness_[index].context, node.device});
    if (!is_first && !segments_[last->second].is_closed &&
        segments_[last->second].probe.steps.size() < kMostSteps)
      return last->second;
    Segment segment{new_name("probe"), node.device};
    segment.probe.is_in_loop = liveness_[index].loop_depth > 0;
    if (!is_first) {
      segments_[last->second].is_closed = true;
      segment.controls.insert(segments_[last->second].name);
    }
    segments_.push_back(std::move(segment));
    return last->second = segments_.size() - 1;
  }

  int32_t take(Segment& segment, Input input, Type type) {
    // A kernel on the C interface cannot read a reference.
    if (std::exchange(type.is_reference, false)) {
      added_.push_back({.name = new_name("value"),
                        .op = "Identity",
                        .device = segment.device,
                        .inputs = {input},
                        .patches = {{"T", type}}});
      input = {added_.back().name};
    }
    const auto known = std::find_if(segment.inputs.begin(), segment.inputs.end(), [&](const Input& other) {
      return input.node != graph::kNoNode && other.node == input.node && other.slot == input.slot;
    });
    if (known != segment.inputs.end()) return static_cast<int32_t>(known - segment.inputs.begin());
    segment.inputs.push_back(input);
    segment.probe.types.push_back(type);
    return static_cast<int32_t>(segment.inputs.size() - 1);
  }

  // Reads the variable that is the node's given input, just before the node or just after it.
  int32_t take_variable(Segment& segment, int32_t index, size_t input, int32_t code, bool before) {
    const Node& node = body_.nodes[index];
    const Type type{code, tf::dtype_of(code), Type::kNumber};
    Node read{.name = new_name("read"),
              .op = "ReadVariableOp",
              .device = node.device,
              .inputs = {node.inputs[input]},
              .patches = {{"dtype", type}}};
    if (before) {
      std::copy_if(node.inputs.begin(), node.inputs.end(), std::back_inserter(read.inputs),
                   std::mem_fn(&Input::is_control));
      waits_.emplace_back(index, graph_.keep({"^", read.name}));
    } else {
      read.inputs.push_back({graph_.keep({"^", own_name(index)})});
    }
    return take(segment, {added_.emplace_back(std::move(read)).name}, type);
  }

  void take_operands_of_call(Segment& segment, int32_t index, Probe::Step& step) {
    const Node& node = body_.nodes[index];
    for (size_t input = 0; input < step.site.variable_types.size(); ++input) {
      const int32_t code = step.site.variable_types[input];
      step.inputs.push_back(code != 0 ? take_variable(segment, index, input, code, true)
                                      : take(segment, node.inputs[input], type_of(node.inputs[input])));
      if (code != 0) step.variables_after.push_back(take_variable(segment, index, input, code, false));
    }
  }

  void add_step(int32_t index, bool has_run) {
    const Node& node = body_.nodes[index];
    const size_t number = segment_for(index);
    Segment& segment = segments_[number];
    for (const size_t earlier : std::exchange(pending_[index], {number})) {
      if (earlier == number) continue;
      segments_[earlier].is_closed = true;
      segment.controls.insert(segments_[earlier].name);
    }
    Probe::Step step{request_.sites[index]};
    const bool is_compiled = !step.site.function.empty();
    if (is_compiled) take_operands_of_call(segment, index, step);
    for (const Input& input : node.inputs) {
      if (!is_compiled && wants_input(step.site, input))
        step.inputs.push_back(take(segment, input, type_of(input)));
    }
    for (int32_t slot = 0; has_run && slot < std::ssize(node.outputs); ++slot) {
      const Type type = node.outputs[slot].type;
      const bool is_wanted = type.kind == Type::kNumber && is_read(index, slot) &&
                             (is_float(type) || step.site.type->judges_inputs());
      const Input output{graph_.keep({own_name(index), ":", std::to_string(slot)}), index, slot};
      if (is_wanted || is_compiled) step.outputs.push_back(take(segment, output, type));
    }
    if (has_run && step.outputs.empty()) {
      const Type type = step.inputs.empty() ? Type{} : segment.probe.types[step.inputs.back()];
      if (step.site.type->needs_read_back(type.dtype) && type_of(node.inputs[0]).kind == Type::kResource)
        step.outputs.push_back(take_variable(segment, index, 0, type.code, false));
      segment.controls.insert(own_name(index));
    }
    segment.probe.steps.push_back(std::move(step));
  }

  // A fetched node gives its name to one that also waits for the probes.
  std::string_view own_name(int32_t index) {
    const std::string_view name = body_.nodes[index].name;
    return is_held_back(index) ? graph_.keep({name, graph::kMark, "own"}) : name;
  }

  [[nodiscard]] bool is_held_back(int32_t index) const {
    const Node& node = body_.nodes[index];
    const OpType::Kind kind = request_.sites[index].type->kind;
    // Under another name, a random op would have another state.
    const bool keeps_state = node.is_stateful && (kind == OpType::kComputes || kind == OpType::kArrives);
    return request_.ends.contains(node.name) && !request_.fed.contains(node.name) && !keeps_state &&
           !node.inputs.empty() && !node.op.ends_with("Switch");
  }

  void hold_back_end(int32_t index) {
    if (!is_held_back(index)) return;
    const Node& node = body_.nodes[index];
    const std::string_view own = own_name(index);
    Node end{.name = node.name, .op = node.outputs.empty() ? "NoOp" : "IdentityN", .device = node.device};
    std::vector<Type> types;
    for (const graph::Output& output : node.outputs) {
      end.inputs.push_back({graph_.keep({own, ":", std::to_string(types.size())})});
      types.push_back(output.type);
    }
    if (!types.empty()) end.patches.push_back({"T", graph_.keep_list(types)});
    end.inputs.push_back({graph_.keep({"^", own})});
    for (const size_t segment : pending_[index])
      end.inputs.push_back({graph_.keep({"^", segments_[segment].name})});
    added_.push_back(std::move(end));
    renamed_.emplace(index, own);
  }

  void add_node(Segment& segment, int64_t (*enrol)(Probe)) {
    Node node{
        .name = segment.name, .op = kProbeOp, .device = segment.device, .inputs = std::move(segment.inputs)};
    for (const std::string_view control : segment.controls)
      node.inputs.push_back({graph_.keep({"^", control})});
    node.patches.push_back({"T", graph_.keep_list(segment.probe.types)});
    node.patches.push_back({"probe", enrol(std::move(segment.probe))});
    added_.push_back(std::move(node));
  }

 public:
  // Apart from `run`, since it changes the inputs that planning reads.
  void rewire() {
    for (const auto& [index, control] : waits_) {
      body_.nodes[index].inputs.push_back({control});
      body_.nodes[index].is_edited = true;
    }
    for (const auto& [index, name] : renamed_) {
      body_.nodes[index].name = name;
      body_.nodes[index].is_edited = true;
    }
    for (Node& node : body_.nodes) {
      for (Input& input : node.inputs) {
        const auto renamed = renamed_.find(input.node);
        if (renamed == renamed_.end()) continue;
        input.text = input.is_control() ? graph_.keep({"^", renamed->second})
                                        : graph_.keep({renamed->second, ":", std::to_string(input.slot)});
        node.is_edited = true;
      }
    }
  }

 private:
  graph::Graph& graph_;
  graph::Body& body_;
  const Request& request_;
  graph::Consumers consumers_;
  std::vector<Liveness> liveness_;
  std::vector<std::set<size_t>> pending_;  // for each node, the segments that whoever reads it must follow
  std::vector<Segment> segments_;
  std::map<std::pair<int32_t, std::string_view>, size_t> last_segments_;  // by context and device
  std::vector<Node> added_;
  std::vector<std::pair<int32_t, std::string_view>> waits_;  // control inputs for the graph's own nodes
  std::map<int32_t, std::string_view> renamed_;
};

}  // namespace

void add_probes(graph::Graph& graph, const Request& request, int64_t (*enrol)(Probe probe)) {
  Planner planner(graph, request);
  planner.run(enrol);
  planner.rewire();
}

}  // namespace whynan::tf_adapter
