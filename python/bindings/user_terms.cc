// What adapters report of the user's own terms: a trainer's steps, a batch's labels and a checkpoint's keys.

#include "user_terms.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "no_gil.h"
#include "owned_operand.h"
#include "whynan/lineage/loaded_tensors.h"
#include "whynan/record/recorder.h"
#include "whynan/record/repro/batch_labels.h"

namespace whynan::python {
namespace {

namespace nb = nanobind;

int64_t next_step() {
  int64_t step = 0;
  Recorder::instance().with_training(
      [&](TrainingTracker& training) { step = training.step_of(Phase::kForward); });
  return step;
}

void add_chart_step(int64_t step, int64_t shown) {
  Recorder::instance().with_journal([&](JournalWriter& journal, const Moment&) {
    journal.add_training(ChartStep{step, shown});
  });
}

void label_batch(const std::vector<uintptr_t>& addresses, const std::vector<std::string>& names,
                 const Shape& elements, Shape indices) {
  const DatasetIndices shared = indices.empty() ? nullptr : std::make_shared<const Shape>(std::move(indices));
  for (size_t at = 0; at < addresses.size(); ++at)
    BatchLabels::instance().add(pointer<const void>(addresses[at]), {names.at(at), elements.at(at), shared});
}

// For a tensor on the host.
void name_loaded(const OwnedOperand& owned, std::string file, std::string key) {
  const WhynanOperand& raw = owned.raw;
  const int64_t size = info(DType{raw.dtype}).size;
  Shape strides = owned.strides;
  for (int64_t& stride : strides) stride *= size;
  const Operand tensor{.view = {raw.data, static_cast<DType>(raw.dtype), owned.shape, strides},
                       .storage = static_cast<TrackedStorage*>(raw.storage),
                       .offset = raw.offset * size,
                       .storage_bytes = raw.storage_bytes};
  Recorder::instance().with_journal([&](JournalWriter& journal, const Moment&) {
    // A later record of a birth replaces the earlier one.
    for (const Birth& birth : LoadedTensors::instance().add(tensor, {std::move(file), std::move(key)}))
      journal.add_training(birth);
  });
}

}  // namespace

void bind_user_terms(nb::module_& module) {
  module.def("next_step", next_step, NoGil());
  module.def("add_chart_step", add_chart_step, NoGil());
  module.def("label_batch", label_batch);
  module.def("unlabel",
             [](uintptr_t address) { BatchLabels::instance().remove(pointer<const void>(address)); });
  module.def("dataset_indices", [](const Shape& rows, int64_t count) {
    return BatchLabels::instance().indices_of(rows, count);
  });
  module.def("name_loaded", name_loaded, NoGil());
  module.def("reading_entry", [](std::string file, std::string key, Shape shape) {
    LoadedTensors::set_entry_being_read(
        file.empty() ? std::nullopt : std::optional(FileEntry{std::move(file), std::move(key)}),
        std::move(shape));
  });
}

}  // namespace whynan::python
