#include "segments.h"

#include "devices.h"
#include "whynan/formats/tensorflow/tensor.h"
#include "whynan/formats/tf_graph/attributes.h"

namespace whynan::tf_adapter {
namespace {

using graph::Input;
using graph::Node;

// At the level `full` a probe holds every tensor of its ops.
constexpr size_t kMaxHeldSteps = 8;

bool is_finite_constant(const Node& node) try {
  tf::Tensor tensor;
  tf::decode(wire::payload_of(tf::attribute_of(node.bytes, "value").value_or(""), 8), tensor);
  // One with no values is all zeros.
  return !tensor.has_numbers() || !check(tensor.view(), {.threads = 1}).has_non_finite();
} catch (const std::exception&) {
  return false;
}

class Divider {
 public:
  Divider(const graph::Body& body, Request& request)
      : body_(body), request_(request), from_gradient_(body.nodes.size()), is_outcome_(body.nodes.size()) {
    result_.segment_of.resize(body.nodes.size(), -1);
    result_.awaited.resize(body.nodes.size());
    result_.pending.resize(body.nodes.size());
  }

  Segments run() && {
    // A write ends a segment, so each comes as late as it can.
    constexpr int64_t kLate = int64_t{1} << 48U;
    std::vector<int64_t> priority;
    for (const OpSite& site : request_.sites)
      priority.push_back(site.order + (site.type->kind == OpType::kWrites ? kLate : 0));
    const std::vector<int32_t> order = running_order(body_, priority);
    liveness_ = liveness_of(body_, order);
    const std::vector<bool> needed = needed_nodes();
    for (const int32_t index : order) {
      find_phase(index);
      find_outcomes(index);
      request_.sites[index].counts_late = liveness_[index].loop_depth == 0;
      if (needed[index]) visit(index);
    }
    return std::move(result_);
  }

 private:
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

  // The recorder would tell this from the inputs, which it seldom sees here.
  void find_phase(int32_t index) {
    Place& place = request_.sites[index].place;
    const std::vector<Input>& inputs = body_.nodes[index].inputs;
    place.reads_gradient = std::any_of(inputs.begin(), inputs.end(), [&](const Input& input) {
      return is_float(type_of(body_, input)) && from_gradient_[input.node];
    });
    // Grappler merges equal constants, so a gradient's seed may stand for the model's own 1.
    if (request_.sites[index].type->kind == OpType::kConstant) return;
    from_gradient_[index] = place.backward || (*place.reads_gradient && !place.differentiable);
  }

  // A NaN that has decided a comparison, or the indices of a sort, does its harm where the outcome is used.
  void find_outcomes(int32_t index) {
    const Node& node = body_.nodes[index];
    OpSite& site = request_.sites[index];
    const OpTraits& traits = site.type->op->traits;
    const bool sorts = traits.is(op_flag::kDecides) && traits.is(op_flag::kMoves);
    bool gives_outcome = site.type->kind == OpType::kCalls;
    for (const Input& input : node.inputs) {
      if (input.is_control()) continue;
      const bool holds_floats = is_float(type_of(body_, input));
      gives_outcome |= holds_floats && (sorts || traits.is(op_flag::kCompares));
      site.takes_outcome |= !holds_floats && is_outcome_[input.node];
    }
    // A Switch only steers a value by its second input.
    const bool is_steered = node.op.ends_with("Switch") && !is_outcome_[node.inputs[0].node];
    is_outcome_[index] = gives_outcome || (site.takes_outcome && !is_steered);
    if (node.op != "LoopCond") return;
    int32_t test = node.inputs[0].node;
    while (body_.nodes[test].op == "Identity") test = body_.nodes[test].inputs[0].node;
    request_.sites[test].is_loop_test = true;
  }

  [[nodiscard]] bool is_worth_probing(int32_t index) const {
    const Node& node = body_.nodes[index];
    const OpSite& site = request_.sites[index];
    const bool gives_floats = std::any_of(node.outputs.begin(), node.outputs.end(),
                                          [](const graph::Output& output) { return is_float(output.type); });
    const bool takes_floats = std::any_of(node.inputs.begin(), node.inputs.end(), [&](const Input& input) {
      return is_float(type_of(body_, input));
    });
    switch (site.type->kind) {
      case OpType::kIgnored:
        return site.is_loss && gives_floats;
      case OpType::kConstant:
        return gives_floats && !is_finite_constant(node);
      case OpType::kComputes:
        return gives_floats || site.takes_outcome || (takes_floats && site.type->judges_inputs());
      default:
        return gives_floats || takes_floats || site.variable.counts_steps() || !site.function.empty();
    }
  }

  void visit(int32_t index) {
    const Node& node = body_.nodes[index];
    const OpType::Kind kind = request_.sites[index].type->kind;
    for (const Input& input : node.inputs)
      result_.pending[index].insert(result_.pending[input.node].begin(), result_.pending[input.node].end());
    bool is_probed = is_worth_probing(index);
    // It has been checked here, once and for all, and may be all that the graph has.
    if (kind == OpType::kConstant && !is_probed) Recorder::instance().count_ops(1);
    if (is_probed && !(node.device.starts_with(request_.host) && can_be_probed(node.device))) {
      Recorder::instance().unwatched(kOtherDevices, true);
      is_probed = false;
    }
    // An op that may raise an error must find the probes before it done. A write would have to copy a
    // variable that a probe still holds.
    const bool comes_first = kind == OpType::kAsserts || node.op == "Assert" || node.op == "_Retval";
    // With stricter control inputs, a probe of its input alone would run where the node does not.
    if (is_probed && comes_first && liveness_[node.inputs[0].node].context == liveness_[index].context)
      add_step(index, false);
    if (is_boundary(node) || comes_first || kind == OpType::kWrites) {
      result_.awaited[index] = std::exchange(result_.pending[index], {});
      for (const size_t segment : result_.awaited[index]) result_.all[segment].is_closed = true;
    }
    if (is_probed && !comes_first) add_step(index, true);
  }

  size_t open_segment(int32_t index) {
    const auto [last, is_first] =
        last_segments_.try_emplace({liveness_[index].context, body_.nodes[index].device});
    Segment segment{.is_in_loop = liveness_[index].loop_depth > 0};
    if (!is_first) {
      Segment& open = result_.all[last->second];
      open.is_closed = open.is_closed || (is_full_ && open.steps.size() == kMaxHeldSteps);
      if (!open.is_closed) return last->second;
      segment.follows.insert(last->second);
    }
    result_.all.push_back(std::move(segment));
    return last->second = result_.all.size() - 1;
  }

  void add_step(int32_t index, bool has_run) {
    const size_t number = open_segment(index);
    for (const size_t earlier : std::exchange(result_.pending[index], {number})) {
      if (earlier == number) continue;
      result_.all[earlier].is_closed = true;  // or it might come to follow this one in turn
      result_.all[number].follows.insert(earlier);
    }
    result_.all[number].steps.push_back({index, has_run});
    result_.segment_of[index] = static_cast<int32_t>(number);
  }

  const graph::Body& body_;
  Request& request_;
  const bool is_full_ = Recorder::instance().level() == Level::kFull;
  std::vector<Liveness> liveness_;
  std::vector<bool> from_gradient_;
  std::vector<bool> is_outcome_;
  std::map<std::pair<int32_t, std::string_view>, size_t> last_segments_;  // by context and device
  Segments result_;
};

}  // namespace

graph::Type type_of(const graph::Body& body, const Input& input) {
  const Node& source = body.nodes[input.node];
  return input.is_control() || !source.is_known ? graph::Type{} : source.outputs[input.slot].type;
}

Segments divide_into_segments(const graph::Body& body, Request& request) {
  if (request.sites.size() != body.nodes.size()) throw Error("a graph's nodes were described wrongly");
  return Divider(body, request).run();
}

}  // namespace whynan::tf_adapter
