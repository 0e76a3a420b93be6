// What adapters report to training/training_health.h. Samples come as the addresses of float64 arrays, which
// the caller keeps alive.

#include "whynan/training/training_health.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.h"
#include "no_gil.h"
#include "owned_operand.h"
#include "whynan/record/recorder.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;
using namespace training;

// The GIL guards it. Nothing asks the recorder while it changes, since that takes letting go of the GIL.
struct RecordedHealth {
  TrainingHealth health;

  void write() {
    std::vector<Record> records = health.take_records();
    if (records.empty()) return;
    const ReleasedGil released;
    Recorder::instance().with_journal([&](JournalWriter& journal, const Moment& now) {
      for (Record& record : records) {
        if (auto* symptom = std::get_if<Symptom>(&record)) symptom->sequence = now.sequence;
        journal.add_training(record);
      }
    });
  }
};

std::span<const double> values_at(uintptr_t address, size_t count) {
  return {std::bit_cast<const double*>(address), address != 0 ? count : 0};
}

template <class Item>
size_t count_picked(const std::vector<Item>& items) {
  size_t count = 0;
  for (const Item& item : items) count += item.picked;
  return count;
}

// `arrays` are in the order of Sample's members; 0 stands for none.
void add_step(RecordedHealth& self, uint64_t id, int64_t number, double rate, uint32_t site,
              const std::vector<Parameter>& parameters, const std::array<uintptr_t, 6>& arrays) {
  const auto array = [&, count = count_picked(parameters)](size_t index) {
    return values_at(arrays[index], count);
  };
  const Sample sample{parameters, array(0), array(1), array(2), array(3), array(4), array(5)};
  bool has_ranks = false;
  if (!parameters.empty()) {
    const ReleasedGil released;
    Recorder::instance().with_journal(
        [&](JournalWriter& journal, const Moment&) { has_ranks = journal.ranks() > 1; });
  }
  self.health.add_step(id, {.number = number, .rate = rate, .sample = parameters.empty() ? nullptr : &sample},
                       site, has_ranks);
  self.write();
}

uint32_t site_for(uint32_t stack, const std::string& op) {
  Recorder& recorder = Recorder::instance();
  const WhynanCall call{.op = &recorder.define_op(op, false), .stack = stack};
  return recorder.recall({call, {}, {}}).site;
}

// Sets them if `sources` is not 0.
uint64_t idle_sources(const OwnedOperand& tensor, uint64_t sources) {
  auto* storage = static_cast<TrackedStorage*>(tensor.raw.storage);
  Recorder::instance().with_training([&](TrainingTracker&) {
    if (sources != 0) storage->idle_sources = sources;
    sources = storage->idle_sources;
  });
  return sources;
}

void bind_facts(nb::module_& module) {
  nb::enum_<UpdateRule::Family>(module, "UpdateFamily")
      .value("OTHER", UpdateRule::kOther)
      .value("MOMENTUM", UpdateRule::kMomentum)
      .value("ADAPTIVE", UpdateRule::kAdaptive);
  nb::class_<UpdateRule>(module, "UpdateRule")
      .def(nb::init<UpdateRule::Family, double, double, double, double, double, bool>());
  nb::class_<Parameter>(module, "SampledParameter")
      .def("__init__",
           [](Parameter* self, uint64_t id, std::string name, uint8_t dtype, int64_t elements, int64_t picked,
              const UpdateRule& rule, bool has_gradient, bool is_replicated, bool is_sharded) {
             new (self) Parameter{id,           std::move(name), static_cast<DType>(dtype),
                                  elements,     picked,          rule,
                                  has_gradient, is_replicated,   is_sharded};
           });
  nb::class_<Trainable>(module, "Trainable")
      .def("__init__",
           [](Trainable* self, uint64_t id, std::string name, uint8_t dtype, int64_t picked, int64_t version,
              bool is_in_graph, bool is_blocked, bool reaches_loss, bool has_optimizer, bool looks_fixed) {
             new (self) Trainable{id,         std::move(name), static_cast<DType>(dtype),
                                  picked,     version,         is_in_graph,
                                  is_blocked, reaches_loss,    has_optimizer,
                                  looks_fixed};
           });
  module.def("picks_of", [](int64_t elements, int64_t parameters) {
    const Picks picks = picks_of(elements, parameters);
    return std::pair(picks.count, picks.stride);
  });
  module.def("heavy_rows", [](const std::vector<double>& weights) { return heavy_rows(weights); });
  module.def("site_for", site_for, NoGil());
  module.def("idle_sources", idle_sources, NoGil());
}

}  // namespace

void bind_training_health(nb::module_& module) {
  using Self = RecordedHealth;
  bind_facts(module);
  nb::class_<Self>(module, "TrainingHealth")
      .def(nb::init())
      .def("add_loss", [](Self& self, double loss, double scale,
                          uint32_t site) { return self.health.add_loss(loss, scale, site); })
      .def("add_trial",
           [](Self& self, Shape rows, Shape dataset_indices, double gradient, double without_rows) {
             self.health.add_trial({std::move(rows), std::move(dataset_indices), gradient, without_rows});
           })
      .def("wants_sample", [](Self& self, uint64_t id) { return self.health.wants_sample(id); })
      .def("add_step", add_step)
      .def("skip_step", [](Self& self) { self.health.skip_step(); })
      .def("optimizer_freed",
           [](Self& self, uint64_t id) {
             self.health.optimizer_freed(id);
             self.write();
           })
      .def("optimizer_changed", [](Self& self) { self.health.idle().start_over(); })
      .def("begin_pass",
           [](Self& self) {
             self.health.idle().pass_began();
             return self.health.idle().wants_survey();
           })
      .def("survey",
           [](Self& self, const std::vector<Trainable>& parameters, uintptr_t values, int64_t step,
              uint32_t site) {
             self.health.idle().survey(parameters, values_at(values, count_picked(parameters)), step,
                                       site != 0);
             self.health.surveyed(site);
             self.write();
           })
      .def("settle", [](Self& self) {
        self.health.settle();
        self.write();
      });
  module.def("number_at", [](uintptr_t address, uint8_t dtype) {
    return load_element(static_cast<DType>(dtype), std::bit_cast<const void*>(address));
  });
}

}  // namespace whynan::python
