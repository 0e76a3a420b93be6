#include "gate.h"

#include "devices.h"
#include "segments.h"
#include "whynan/formats/tensorflow/tensor.h"

namespace whynan::tf_adapter {
namespace {

using graph::Input;
using graph::Node;
using graph::Type;

Type number_type(DType dtype) { return {tf::data_type_of(dtype), dtype, Type::kNumber}; }

void add_as_it_is(Edits& edits, Node node, Probe probe, Enrol enrol) {
  std::vector<Type> types;
  for (const Probe::Tensor& tensor : probe.tensors) {
    if (tensor.input != Probe::kNone) types.push_back(tensor.type);
  }
  node.patches = {{"T", edits.graph.keep_list(types)}, {"probe", enrol(std::move(probe))}};
  edits.added.push_back(std::move(node));
}

class Gate {
 public:
  Gate(Edits& edits, Node node, Probe probe, Enrol enrol)
      : edits_(edits),
        node_(std::move(node)),
        probe_(std::move(probe)),
        enrol_(enrol),
        device_(std::exchange(node_.device, edits.graph.keep({host_of(node_.device)}))) {
    for (int32_t place = 0; place < std::ssize(probe_.tensors); ++place) {
      if (probe_.tensors[place].is_checked) summarised_.insert(place);
    }
    for (const Probe::Step& step : probe_.steps) classify(step);
    std::erase_if(summarised_, [&](int32_t place) {
      return !is_float(probe_.tensors[place].type) || always_copied_.contains(place);
    });
    summarised_.insert(terms_.begin(), terms_.end());
  }

  void add() && {
    if (needs_finite_values_ || !std::ranges::all_of(summarised_, [&](int32_t place) {
          return can_be_summarised(probe_.tensors[place].type.dtype);
        }))
      return add_as_it_is(edits_, std::move(node_), std::move(probe_), enrol_);
    if (summarised_.empty()) return add_probe_of_finite(node_.name, {});
    const Input is_finite = add_check();
    const Input branch = add_node("Switch", node_.device, {is_finite, is_finite}, DType::kBool);
    const Input if_bad = slot_of(branch, 0);
    const Input if_finite = slot_of(branch, 1);
    const std::string_view of_finite = edits_.new_name("probe");
    const std::string_view of_bad = edits_.new_name("probe");
    add_probe_of_finite(of_finite, {once_given(if_finite)});
    add_probe_of_bad(of_bad, once_given(if_bad));
    // This has the name that others wait for, and runs after whichever probe does.
    const auto after = [&](const Input& taken, std::string_view probe) {
      return add_node("Identity", node_.device, {taken, edits_.after(probe)}, DType::kBool);
    };
    add_node("Merge", node_.device, {after(if_bad, of_bad), after(if_finite, of_finite)}, DType::kBool,
             {{"N", int64_t{2}}});
    edits_.added.back().name = node_.name;
  }

 private:
  void classify(const Probe::Step& step) {
    const OpSite& site = step.site;
    needs_finite_values_ |= site.needs_finite_values;
    // A mask's constant is never finite, and would open the gate in every run.
    if (site.type->kind == OpType::kConstant) always_copied_.insert(step.outputs.begin(), step.outputs.end());
    if (site.variable.use == Variable::kLoweredScale)
      always_copied_.insert(step.inputs.begin(), step.inputs.end());
    if (site.type->kind == OpType::kComputes) return;
    if (step.late_read) {
      terms_.insert(step.inputs.back());
      return;
    }
    for (const auto* places : {&step.inputs, &step.outputs, &step.variables_after}) {
      for (const int32_t place : *places) {
        if (probe_.tensors[place].input != Probe::kNone) summarised_.insert(place);
      }
    }
  }

  Input add_node(std::string_view op, std::string_view device, std::vector<Input> inputs, DType type,
                 std::vector<graph::Attribute> attributes = {}) {
    attributes.push_back({"T", number_type(type)});
    edits_.added.push_back({.name = edits_.new_name("gate"),
                            .op = op,
                            .device = device,
                            .inputs = std::move(inputs),
                            .patches = std::move(attributes)});
    return {edits_.added.back().name};
  }

  [[nodiscard]] Input slot_of(const Input& node, size_t slot) const {
    return {edits_.graph.keep({node.text, ":", std::to_string(slot)})};
  }

  // A control input that is dead unless the Switch gives this output.
  Input once_given(const Input& output) {
    return edits_.after(add_node("Identity", node_.device, {output}, DType::kBool).text);
  }

  Input add_summary(int32_t place) {
    const Probe::Tensor& tensor = probe_.tensors[place];
    const Type float32 = number_type(DType::kFloat32);
    Input values = node_.inputs[tensor.input];
    DType dtype = tensor.type.dtype;
    if (dtype == DType::kBFloat16) {  // for which the summary has no GPU kernel
      edits_.added.push_back({.name = edits_.new_name("gate"),
                              .op = "Cast",
                              .device = device_,
                              .inputs = {values},
                              .patches = {{"SrcT", tensor.type}, {"DstT", float32}, {"Truncate", false}}});
      values = {edits_.added.back().name};
      dtype = DType::kFloat32;
    }
    // The square of a term overflows long before the term can make a sum do so.
    if (terms_.contains(place)) values = add_node("L2Loss", device_, {values}, dtype);
    return add_node("DebugNumericSummaryV2", device_, {values}, dtype,
                    {{"tensor_debug_mode", kReduceInfNanThreeSlots},
                     {"tensor_id", int64_t{-1}},
                     {"output_dtype", float32}});
  }

  // One truth value, on the host.
  Input add_check() {
    std::vector<Input> summaries;
    for (const int32_t place : summarised_) summaries.push_back(add_summary(place));
    const auto count = static_cast<int64_t>(summaries.size());
    const Input sum =
        count == 1 ? summaries[0] : add_node("AddN", device_, summaries, DType::kFloat32, {{"N", count}});
    // This reduction needs no constant for its axes, which would have to enter the frame of a loop.
    const Input scalar = add_node("L2Loss", node_.device, {sum}, DType::kFloat32);
    return add_node("IsFinite", node_.device, {scalar}, DType::kFloat32);
  }

  void add_probe_of_finite(std::string_view name, std::vector<Input> controls) {
    Node node{.name = name, .op = kProbeOp, .device = node_.device};
    Probe probe{.tensors = probe_.tensors, .steps = probe_.steps, .is_in_loop = probe_.is_in_loop};
    for (int32_t place = 0; place < std::ssize(probe.tensors); ++place) {
      Probe::Tensor& tensor = probe.tensors[place];
      const int32_t input = std::exchange(tensor.input, Probe::kNone);
      tensor.is_checked = tensor.is_lost = false;
      if (input == Probe::kNone || !always_copied_.contains(place)) continue;
      tensor.input = static_cast<int32_t>(node.inputs.size());
      node.inputs.push_back(node_.inputs[input]);
    }
    std::ranges::copy_if(node_.inputs, std::back_inserter(controls), std::mem_fn(&Input::is_control));
    node.inputs.insert(node.inputs.end(), controls.begin(), controls.end());
    add_as_it_is(edits_, std::move(node), std::move(probe), enrol_);
  }

  // TensorFlow sends every live tensor that a node on the host reads, so they have to die on the device.
  void add_probe_of_bad(std::string_view name, const Input& is_bad) {
    Node node{.name = name, .op = kProbeOp, .device = node_.device, .inputs = node_.inputs};
    Node held{.name = edits_.new_name("held"), .op = "IdentityN", .device = device_};
    std::vector<Type> types;
    for (const Probe::Tensor& tensor : probe_.tensors) {
      if (tensor.input == Probe::kNone) continue;
      held.inputs.push_back(std::exchange(node.inputs[tensor.input], slot_of({held.name}, types.size())));
      types.push_back(tensor.type);
    }
    held.inputs.push_back(is_bad);
    for (const Probe::Step& step : probe_.steps) {
      if (step.late_read) edits_.added[*step.late_read].inputs.push_back(is_bad);
    }
    held.patches = {{"T", edits_.graph.keep_list(types)}};
    edits_.added.push_back(std::move(held));
    add_as_it_is(edits_, std::move(node), std::move(probe_), enrol_);
  }

  Edits& edits_;
  Node node_;  // on the host
  Probe probe_;
  Enrol enrol_;
  std::string_view device_;
  // Among the probe's tensors.
  std::set<int32_t> summarised_;
  std::set<int32_t> always_copied_;
  std::set<int32_t> terms_;  // that are added to variables
  bool needs_finite_values_ = Recorder::instance().level() == Level::kFull;
};

}  // namespace

void add_probe(Edits& edits, Node node, Probe probe, Enrol enrol) {
  if (is_host(node.device)) return add_as_it_is(edits, std::move(node), std::move(probe), enrol);
  Gate(edits, std::move(node), std::move(probe), enrol).add();
}

}  // namespace whynan::tf_adapter
