#include "probes.h"

#include "devices.h"
#include "exposure.h"
#include "gate.h"
#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/tf_graph/attributes.h"

namespace whynan::tf_adapter {
namespace {

using graph::Input;
using graph::Node;
using graph::Type;

bool can_be_held(const Type& type) { return !type.is_handle() && type.kind != Type::kString; }

// Makes one segment's probe, and the inputs of its node.
class ProbeBuilder {
 public:
  ProbeBuilder(Edits& edits, const Request& request, const Exposure& exposure, size_t segment)
      : edits_(edits),
        body_(edits.graph.bodies[0]),
        request_(request),
        exposure_(exposure),
        segment_(segment) {}

  void add_step(int32_t index, bool has_run) {
    const Node& op = body_.nodes[index];
    Probe::Step step{request_.sites[index]};
    node.device = op.device;
    const bool is_compiled = !step.site.function.empty();
    if (is_compiled) take_operands_of_call(index, step);
    for (const Input& input : op.inputs) {
      if (!is_compiled && wants_input(step.site, input)) step.inputs.push_back(take(input));
    }
    for (const Input& judged : exposure_.judged_by(index)) probe.tensors[take(judged)].is_checked = true;
    for (int32_t slot = 0; has_run && slot < std::ssize(op.outputs); ++slot) {
      const Type type = op.outputs[slot].type;
      const bool is_wanted = type.kind == Type::kNumber && exposure_.is_read(index, slot) &&
                             (is_float(type) || step.site.takes_outcome || step.site.type->judges_inputs());
      if (!is_wanted && !(is_compiled && can_be_held(type))) continue;
      Probe::Tensor& output = probe.tensors[step.outputs.emplace_back(take(edits_.output_of(index, slot)))];
      output.is_checked |=
          output.input != Probe::kNone && is_float(type) && step.site.type->kind == OpType::kComputes;
    }
    if (has_run && step.outputs.empty() && !step.inputs.empty()) read_back(index, step);
    if (has_run && (step.outputs.empty() || step.late_read || awaited.empty())) awaited.push_back(index);

    probe.steps.push_back(std::move(step));
  }

  Probe probe;
  Node node{.op = kProbeOp};
  std::vector<int32_t> awaited;  // nodes that no input says have run; the first ties the probe to its branch

 private:
  // Of the other inputs, lineage needs a comparison's outcome, and indices that a NaN may have picked.
  [[nodiscard]] bool wants_input(const OpSite& site, const Input& input) const {
    if (site.type->kind == OpType::kIgnored) return false;  // a loop's exit has its input in another frame
    const Type type = type_of(body_, input);
    if (type.kind != Type::kNumber || (type.is_reference && site.type->kind == OpType::kWrites)) return false;
    return is_float(type) || site.takes_outcome || site.place.op->traits.is(op_flag::kElementwise) ||
           request_.sites[input.node].type->op->traits.is(op_flag::kDecides);
  }

  int32_t take(const Input& tensor) {
    if (const auto known = places_.find({tensor.node, tensor.slot}); known != places_.end())
      return known->second;
    const Type type = type_of(body_, tensor);
    if (!exposure_.is_left_out(tensor, segment_)) {
      const int32_t place = places_[{tensor.node, tensor.slot}] = hold(tensor, type);
      probe.tensors[place].home = exposure_.home_of_copy(tensor, node.device);
      probe.tensors[place].is_lost = exposure_.is_lost(tensor);
      return place;
    }
    const Input root = exposure_.root_of(tensor);
    const int32_t alias_of = root.node != tensor.node ? take(root) : Probe::kNone;
    write_op(tensor.node);
    probe.tensors.push_back({.type = type, .node = tensor.node, .slot = tensor.slot, .alias_of = alias_of});
    return places_[{tensor.node, tensor.slot}] = static_cast<int32_t>(probe.tensors.size() - 1);
  }

  int32_t hold(Input tensor, Type type) {
    // A kernel on the C interface cannot read a reference.
    if (std::exchange(type.is_reference, false)) {
      edits_.added.push_back({.name = edits_.new_name("value"),
                              .op = "Identity",
                              .device = node.device,
                              .inputs = {tensor},
                              .patches = {{"T", type}}});
      tensor = {edits_.added.back().name};
    }
    probe.tensors.push_back({type, static_cast<int32_t>(node.inputs.size())});
    node.inputs.push_back(tensor);
    return static_cast<int32_t>(probe.tensors.size() - 1);
  }

  // Into the probe's own graph.
  void write_op(int32_t index) {
    if (!written_.insert(index).second) return;
    const Node& op = body_.nodes[index];
    std::vector<std::string> inputs;
    for (const Input& input : op.inputs) {
      if (input.is_control()) continue;
      const Probe::Tensor tensor = probe.tensors[take(input)];
      if (tensor.input == Probe::kNone) {
        inputs.push_back(Probe::name_of_node(tensor.node) + ":" + std::to_string(tensor.slot));
      } else {
        inputs.push_back(write_placeholder(tensor));
      }
    }
    wire::Writer out(probe.graph);
    wire::put_message(out, 1, [&](wire::Writer& proto) {
      wire::put(proto, 1, Probe::name_of_node(index));
      wire::put(proto, 2, op.op);
      for (const std::string& input : inputs) wire::put(proto, 3, input);
      wire::for_each(op.bytes, tf::kAttributeField, [&](std::string_view entry) {
        const std::string_view name = wire::payload_of(entry, 1);
        if (name != "_class" && name != "_output_shapes") wire::put(proto, tf::kAttributeField, entry);
      });
    });
  }

  std::string write_placeholder(const Probe::Tensor& held) {
    std::string name = Probe::name_of_input(held.input);
    if (!placeholders_.insert(held.input).second) return name;
    wire::Writer out(probe.graph);
    wire::put_message(out, 1, [&](wire::Writer& proto) {
      wire::put(proto, 1, name);
      wire::put(proto, 2, "Placeholder");
      wire::put_message(proto, tf::kAttributeField, [&](wire::Writer& entry) {
        wire::put(entry, 1, "dtype");
        wire::put_message(entry, 2, [&](wire::Writer& value) { value.add_enum(6, held.type.code); });
      });
    });
    return name;
  }

  // Reads the variable that is the op's given input, just before the op or just after it.
  int32_t hold_variable(int32_t index, size_t input, int32_t code, bool before) {
    const Node& op = body_.nodes[index];
    const Type type{code, tf::dtype_of(code), Type::kNumber};
    Node read{.name = edits_.new_name("read"),
              .op = "ReadVariableOp",
              .device = op.device,
              .inputs = {op.inputs[input]},
              .patches = {{"dtype", type}}};
    if (before) {
      std::copy_if(op.inputs.begin(), op.inputs.end(), std::back_inserter(read.inputs),
                   std::mem_fn(&Input::is_control));
      edits_.controls.emplace_back(index, edits_.after(read.name));
    } else {
      read.inputs.push_back(edits_.after(op.name, index));
    }
    const int32_t place = hold({edits_.added.emplace_back(std::move(read)).name}, type);
    if (!is_host(op.device)) probe.tensors[place].home = exposure_.home_of_variable(op.inputs[input]);
    return place;
  }

  void read_back(int32_t index, Probe::Step& step) {
    const Node& op = body_.nodes[index];
    const OpType& write = *step.site.type;
    const Type term = probe.tensors[step.inputs.back()].type;
    if (type_of(body_, op.inputs[0]).kind != Type::kResource) return;
    if (!write.needs_read_back(term.dtype)) {
      if (write.arithmetic != OpType::kAdds || !is_float(term) || is_host(op.device)) return;
      step.late_read = edits_.added.size();
    }
    for (size_t input = 0; type_of(body_, op.inputs[input]).kind == Type::kResource; ++input)
      step.outputs.push_back(hold_variable(index, input, term.code, false));
  }

  void take_operands_of_call(int32_t index, Probe::Step& step) {
    for (size_t input = 0; input < step.site.variable_types.size(); ++input) {
      const int32_t code = step.site.variable_types[input];
      if (code == 0 && !can_be_held(type_of(body_, body_.nodes[index].inputs[input]))) continue;
      step.inputs.push_back(code != 0 ? hold_variable(index, input, code, true)
                                      : take(body_.nodes[index].inputs[input]));
      if (code != 0) step.variables_after.push_back(hold_variable(index, input, code, false));
    }
  }

  Edits& edits_;
  const graph::Body& body_;
  const Request& request_;
  const Exposure& exposure_;
  size_t segment_;
  std::map<std::pair<int32_t, int32_t>, int32_t> places_;
  std::set<int32_t> written_;
  std::set<int32_t> placeholders_;
};

// A session would prune the probes, so a node that it fetches gives its name to one that waits for them.
std::map<int32_t, std::string_view> hold_back_ends(Edits& edits, const Request& request,
                                                   const Segments& segments,
                                                   std::span<const std::string_view> probes) {
  std::map<int32_t, std::string_view> renamed;
  const graph::Body& body = edits.graph.bodies[0];
  for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
    const Node& node = body.nodes[index];
    if (!request.ends.contains(node.name) || segments.pending[index].empty()) continue;
    // Under another name, a random op would have another state.
    const OpType::Kind kind = request.sites[index].type->kind;
    if (node.op.ends_with("Switch") ||
        (node.is_stateful && (kind == OpType::kComputes || kind == OpType::kArrives)))
      continue;
    renamed[index] = edits.graph.keep({node.name, graph::kMark, "own"});
    Node end{.name = node.name, .op = node.outputs.empty() ? "NoOp" : "IdentityN", .device = node.device};
    std::vector<Type> types;
    for (const graph::Output& output : node.outputs) {
      end.inputs.push_back(edits.output_of(index, static_cast<int32_t>(types.size())));
      types.push_back(output.type);
    }
    if (!types.empty()) end.patches.push_back({"T", edits.graph.keep_list(types)});
    end.inputs.push_back(edits.after(node.name, index));
    for (const size_t segment : segments.pending[index]) end.inputs.push_back(edits.after(probes[segment]));
    edits.added.push_back(std::move(end));
  }
  return renamed;
}

void carry_out(Edits& edits, const std::map<int32_t, std::string_view>& renamed) {
  std::vector<Node>& nodes = edits.graph.bodies[0].nodes;
  std::move(edits.added.begin(), edits.added.end(), std::back_inserter(nodes));
  for (const auto& [index, control] : edits.controls) {
    nodes[index].inputs.push_back(control);
    nodes[index].is_edited = true;
  }
  for (const auto& [index, name] : renamed) {
    nodes[index].name = name;
    nodes[index].is_edited = true;
  }
  for (Node& node : nodes) {
    for (Input& input : node.inputs) {
      if (!renamed.contains(input.node)) continue;
      input =
          input.is_control() ? edits.after(nodes[input.node].name) : edits.output_of(input.node, input.slot);
      node.is_edited = true;
    }
  }
}

}  // namespace

void add_probes(graph::Graph& graph, Request request, std::string_view versions,
                int64_t (*enrol)(Probe probe)) {
  const graph::Body& body = graph.bodies[0];
  const Segments segments = divide_into_segments(body, request);
  const Exposure exposure(body, request, segments);
  const bool has_device = !std::ranges::all_of(body.nodes, is_host, &Node::device);
  Edits edits{graph};
  std::vector<std::string_view> names(segments.all.size());
  for (std::string_view& name : names) name = edits.new_name("probe");
  for (size_t number = 0; number < segments.all.size(); ++number) {
    const Segment& segment = segments.all[number];
    ProbeBuilder builder(edits, request, exposure, number);
    for (const Segment::Step step : segment.steps) builder.add_step(step.node, step.has_run);
    Node& node = builder.node;
    Probe& probe = builder.probe;
    for (const int32_t index : builder.awaited)
      node.inputs.push_back(edits.after(body.nodes[index].name, index));
    for (const size_t earlier : segment.follows) node.inputs.push_back(edits.after(names[earlier]));
    if (!probe.graph.empty()) probe.graph += wire::field_header(4, versions.size()).append(versions);
    probe.is_in_loop = segment.is_in_loop;
    node.name = names[number];
    probe.meets_copies = has_device;
    add_probe(edits, std::move(node), std::move(probe), enrol);
  }
  for (int32_t index = 0; index < std::ssize(body.nodes); ++index) {
    for (const size_t segment : segments.awaited[index])
      edits.controls.emplace_back(index, edits.after(names[segment]));
  }
  carry_out(edits, hold_back_ends(edits, request, segments, names));
}

}  // namespace whynan::tf_adapter
