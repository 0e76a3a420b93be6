// The shadow, for the runtimes whose tensors reach Python as arrays. See whynan/_shadow.py.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "held_value.h"
#include "whynan/base/thresholds.h"
#include "whynan/shadow/ranking.h"
#include "whynan/shadow/recorded_shadow.h"
#include "whynan/shadow/shadow_api.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using SharedShadow = std::shared_ptr<shadow::RecordedShadow>;

// A Python object whose `value` is a HeldValue, and whose `is_shared` is as in shadow::Tensor.
class ArrayTensor final : public shadow::Tensor {
 public:
  explicit ArrayTensor(nb::object given) : array(std::move(given)) {}

  [[nodiscard]] shadow::HostValues read() const override {
    const auto owner = std::make_shared<nb::object>(array.attr("value"));
    const TensorView& view = nb::cast<const HeldValue&>(*owner).value.view;
    return {view.data, view.dtype, owner};
  }
  [[nodiscard]] bool is_shared() const override { return nb::cast<bool>(array.attr("is_shared")); }

  const nb::object array;
};

class ArrayOperation final : public shadow::Operation {
 public:
  explicit ArrayOperation(nb::callable function) : function_(std::move(function)) {}

  bool run(std::span<const shadow::TensorPtr> inputs, const shadow::Precision& precision,
           std::span<shadow::TensorPtr> outputs) override {
    nb::list arrays;
    for (const shadow::TensorPtr& input : inputs)
      arrays.append(static_cast<const ArrayTensor&>(*input).array);
    const nb::object results = function_(arrays, precision);
    if (results.is_none()) return false;
    for (size_t index = 0; index < outputs.size(); ++index)
      outputs[index] = std::make_shared<ArrayTensor>(results[index]);
    return true;
  }

 private:
  nb::callable function_;
};

// One hold on a value.
struct ShadowValue {
  ShadowValue(SharedShadow of, shadow::Value* held) : owner(std::move(of)), value(held) {}
  ShadowValue(const ShadowValue&) = delete;
  ShadowValue& operator=(const ShadowValue&) = delete;
  ~ShadowValue() { owner->shadow.release(value); }

  SharedShadow owner;
  shadow::Value* value;
};
using SharedValue = std::shared_ptr<ShadowValue>;

uint32_t site_of(const Place& place) {
  const WhynanCall call{.op = place.op, .stack = place.stack, .differentiable = place.differentiable};
  return Recorder::instance().recall({call, {}, {}, &place}).site;
}

SharedValue add_leaf(const SharedShadow& self, nb::object array, uint8_t code, int64_t elements) {
  auto tensor = std::make_shared<ArrayTensor>(std::move(array));
  return std::make_shared<ShadowValue>(
      self, self->shadow.add_leaf(std::move(tensor), static_cast<DType>(code), elements));
}

std::pair<shadow::Shadow::Next, std::vector<SharedValue>> follow(
    const SharedShadow& self, const Place& place, nb::callable function,
    const std::vector<ShadowValue*>& inputs, const std::vector<std::pair<uint8_t, int64_t>>& outputs) {
  shadow::Call call{.operation = std::make_unique<ArrayOperation>(std::move(function)),
                    .traits = &place.op->traits,
                    .site = site_of(place),
                    .is_backward = place.backward,
                    .is_differentiable = place.differentiable};
  for (const ShadowValue* input : inputs) {
    call.inputs.push_back(input->value);
    call.read_elements += input->value->elements;
  }
  for (const auto& [dtype, elements] : outputs)
    call.outputs.push_back({.dtype = static_cast<DType>(dtype), .elements = elements});
  std::vector<shadow::Value*> made(outputs.size());
  const shadow::Shadow::Next next = self->shadow.follow(std::move(call), made);
  std::vector<SharedValue> values;
  values.reserve(made.size());
  for (shadow::Value* value : made)
    values.push_back(value != nullptr ? std::make_shared<ShadowValue>(self, value) : nullptr);
  return {next, values};
}

void judge(const SharedShadow& self, RoundingSink sink, const Place& place, const ShadowValue& value,
           nb::object real) {
  self->shadow.judge({sink, site_of(place), value.value, shadow::Part::whole(*value.value)},
                     ArrayTensor(std::move(real)));
}

void judge_gradients(const SharedShadow& self, const std::vector<ShadowValue*>& gradients,
                     const std::vector<nb::object>& real) {
  std::vector<shadow::Value*> values;
  std::vector<shadow::TensorPtr> tensors;
  for (size_t index = 0; index < gradients.size(); ++index) {
    values.push_back(gradients[index]->value);
    tensors.push_back(std::make_shared<ArrayTensor>(real.at(index)));
  }
  self->shadow.judge_gradients(values, tensors);
}

}  // namespace

void bind_shadow(nb::module_& module) {
  using shadow::Precision;
  using shadow::Shadow;
  module.attr("shadow_api") = nb::capsule(whynan_shadow_api());
  module.attr("SHADOW_BYTES") = threshold::kShadowBytes;
  nb::class_<shadow::Ranking>(module, "Ranking")
      .def_ro("order", &shadow::Ranking::order)
      .def_ro("errors", &shadow::Ranking::errors)
      .def_ro("error", &shadow::Ranking::error)
      .def_ro("kept", &shadow::Ranking::kept)
      .def_ro("error_after", &shadow::Ranking::error_after);
  module.def("rank_by_error", [](size_t modules, const nb::callable& error_with) {
    return shadow::rank_by_error(modules, [&](std::span<const size_t> narrow) {
      return nb::cast<double>(error_with(std::vector(narrow.begin(), narrow.end())));
    });
  });
  nb::enum_<RoundingSink>(module, "RoundingSink")
      .value("RESULT", RoundingSink::kResult)
      .value("LOSS", RoundingSink::kLoss)
      .value("RANKING", RoundingSink::kRanking)
      .value("OUTCOME", RoundingSink::kOutcome);
  nb::enum_<Shadow::Next>(module, "ShadowNext")
      .value("NOTHING", Shadow::Next::kNothing)
      .value("JUDGE_RANKING", Shadow::Next::kJudgeRanking)
      .value("JUDGE_OUTCOME", Shadow::Next::kJudgeOutcome);
  nb::class_<Precision>(module, "Precision")
      .def_prop_ro("is_own", [](const Precision& self) { return self.type == Precision::kOwn; })
      .def_prop_ro("is_float64", [](const Precision& self) { return self.type == Precision::kFloat64; })
      .def_ro("rounds_results", &Precision::rounds_results)
      .def_prop_ro("scaled_peak", &Precision::scaled_peak)
      .def_prop_ro("as_type", [](const Precision& self) {
        return self.as == DType::kUnknown ? "" : info(self.as).name.data();
      });
  nb::class_<ShadowValue>(module, "ShadowValue")
      .def_prop_ro("is_inexact", [](const ShadowValue& self) { return Shadow::is_inexact(*self.value); })
      .def("note_number", [](const ShadowValue& self, double number) {
        self.owner->shadow.note_number(*self.value, number);
      });
  nb::class_<shadow::RecordedShadow>(module, "Shadow")
      .def(nb::init())
      .def_static("can_follow",
                  [](const Place& place) {
                    return Shadow::can_follow(place.op->traits) && !place.op->traits.is(op_flag::kTemplate);
                  })
      .def_static("picking_operand", [](const Place& place) { return place.op->traits.picking_operand; })
      .def("add_leaf", add_leaf)
      .def_prop_ro("bytes", [](shadow::RecordedShadow& self) { return self.shadow.budget().bytes(); })
      .def_prop_ro("is_unlimited",
                   [](shadow::RecordedShadow& self) { return self.shadow.budget().is_unlimited(); })
      .def("follow", follow)
      .def("judge", judge)
      .def("judge_gradients", judge_gradients)
      .def("note_work", [](shadow::RecordedShadow& self, int64_t work) { self.shadow.note_work(work); })
      .def("note_pass", [](shadow::RecordedShadow& self) { self.shadow.note_pass(); })
      .def("ops_to_rest", [](shadow::RecordedShadow& self) { return self.shadow.ops_to_rest(); });
}

}  // namespace whynan::python
