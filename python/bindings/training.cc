// The facts that adapters in Python report to the TrainingTracker.

#include <nanobind/stl/vector.h>

#include "../../adapters/xla/gradients.h"
#include "bindings.h"
#include "held_value.h"
#include "no_gil.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

// What Python holds in place of the tracker, which only the recorder may touch.
struct TrainingFacts {};

template <class... Arguments>
auto reporting(void (TrainingTracker::*fact)(Arguments...)) {
  return [fact](Arguments... arguments) {
    Recorder::instance().with_training([&](TrainingTracker& training) { (training.*fact)(arguments...); });
  };
}

std::vector<Value*> values_in(const std::vector<HeldValue*>& holders) {
  std::vector<Value*> values;
  for (HeldValue* holder : holders) values.push_back(&holder->value);
  return values;
}

void bind_rounds(nb::class_<TrainingFacts>& facts) {
  using Holders = const std::vector<HeldValue*>&;
  facts.def_static("optimizer_gathers", reporting(&TrainingTracker::optimizer_gathers), NoGil())
      .def_static(
          "weights_are",
          [](int64_t site, Holders holders) {
            std::vector<Value> weights;
            for (const HeldValue* holder : holders) weights.push_back(holder->value);
            xla::weights_are(site, weights);
          },
          NoGil())
      .def_static("gradient_expected", reporting(&TrainingTracker::gradient_expected), NoGil())
      .def_static(
          "gradient_began",
          [](int64_t site, Holders weights, uint32_t stack) {
            xla::gradient_began(site, values_in(weights), stack);
          },
          NoGil())
      .def_static("gradients_began", xla::gradients_began, NoGil())
      .def_static("gradient_ended", reporting(&TrainingTracker::gradient_ended), NoGil())
      .def_static(
          "loss_seen",
          [](HeldValue& loss, double scale, uint32_t stack) { xla::loss_seen(loss.value, scale, stack); },
          NoGil())
      .def_static("half_gradient_overflowed", reporting(&TrainingTracker::half_gradient_overflowed), NoGil())
      .def_static(
          "tensor_tested", [](HeldValue& tensor, uint32_t stack) { xla::tensor_tested(tensor.value, stack); },
          NoGil())
      .def_static(
          "weight_moved", [](HeldValue& sum, uint32_t stack) { xla::weight_moved(sum.value, stack); },
          NoGil())
      .def_static(
          "call_returned", [](Holders results) { xla::call_returned(values_in(results)); }, NoGil())
      .def_static("no_gradient_follows", xla::no_gradient_follows, NoGil())
      .def_static("is_undecided", xla::is_undecided, NoGil())
      .def_static(
          "is_bad_loss", [](HeldValue& tensor) { return xla::is_bad_loss(tensor.value); }, NoGil());
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<TrainingFacts> facts(module, "TrainingFacts");
  facts.def_static("optimizer_made", reporting(&TrainingTracker::optimizer_made), NoGil())
      .def_static("optimizer_freed", reporting(&TrainingTracker::optimizer_freed), NoGil())
      .def_static(
          "optimizer_stepped",
          [](uint64_t id) { reporting (&TrainingTracker::optimizer_stepped)({id}, false); }, NoGil())
      .def_static("scaler_found", reporting(&TrainingTracker::scaler_found), NoGil());
  bind_rounds(facts);
  module.attr("training") = nb::cast(TrainingFacts{});
}

}  // namespace whynan::python
