#include "kernel.h"

#include <deque>
#include <set>

#include "devices.h"
#include "recompute.h"
#include "whynan/base/error.h"

namespace whynan::tf_adapter {
namespace {

// The tensors of so many ops are computed again at a time, which bounds the memory that it takes.
constexpr size_t kStepsAtOnce = 256;

constexpr const char* kLostOutcomes =
    "truth values or indices that a non-finite value decided in a TensorFlow graph on a GPU; run it on the "
    "CPU";

constexpr const char* kUnreadSum =
    "a variable of a TensorFlow graph that a huge term may have overflowed; run it with "
    "tf.config.run_functions_eagerly(True)";

struct Kernel {
  explicit Kernel(Probe given) : probe(std::move(given)) {}

  Probe probe;
  Recomputer recomputer{probe};
};

CheckCall check_call = nullptr;
std::mutex kernels_mutex;
// TensorFlow may make a node's kernel again at any time, so these last.
std::deque<Kernel>& kernels = *new std::deque<Kernel>;

// One run of a probe.
class Run {
 public:
  Run(Kernel& kernel, void* context)
      : kernel_(kernel), probe_(kernel.probe), context_(context), slots_(probe_.tensors.size()) {}

  void go() {
    const bool checks_all = has_stored_overflow();
    for (int32_t place = 0; place < std::ssize(slots_); ++place) {
      const Probe::Tensor& tensor = probe_.tensors[place];
      if (!tensor.is_checked &&
          !(checks_all && tensor.input != Probe::kNone && is_inexact(tensor.type.dtype)))
        continue;
      slots_[place].health = check(held(place).view, {.threads = 1});
      is_suspect_ = is_suspect_ || slots_[place].health.has_non_finite();
    }
    if (probe_.meets_copies && Values::instance().holds_origins()) find_origins_of_inputs();
    // With the weights ruined nearly everything is NaN, and nothing more can be learnt.
    const bool recomputes = is_suspect_ && !Recorder::instance().weights_are_ruined();
    for (std::span<const Probe::Step> rest = probe_.steps; !rest.empty();) {
      const auto some = rest.first(std::min(rest.size(), kStepsAtOnce));
      if (recomputes) recompute(some);
      for (const Probe::Step& step : some) take(step);
      rest = rest.subspan(some.size());
    }
    if (unseen_ > 0) Recorder::instance().count_ops(unseen_);
    if (probe_.meets_copies && Values::instance().holds_origins()) note_lost_outcomes();
  }

 private:
  struct Slot {
    OwnedTensor tensor;
    Shape shape;
    Value value;
    Health health;
  };

  void fill(int32_t place, OwnedTensor tensor) {
    Slot& slot = slots_[place];
    slot.tensor = std::move(tensor);
    slot.shape.resize(api.TF_NumDims(slot.tensor.get()));
    for (int axis = 0; axis < std::ssize(slot.shape); ++axis)
      slot.shape[axis] = api.TF_Dim(slot.tensor.get(), axis);
    const void* data = api.TF_TensorData(slot.tensor.get());
    if (data == nullptr && element_count(slot.shape) != 0) slot.shape = {0};  // an output that was not filled
    slot.value.view = {data, probe_.tensors[place].type.dtype, slot.shape};
  }

  const Value& held(int32_t place) {
    Slot& slot = slots_[place];
    if (slot.tensor) return slot.value;
    void* tensor = nullptr;
    api.TF_GetInput(context_, probe_.tensors[place].input, &tensor, status());
    if (has_failed()) throw Error("a probe's input cannot be read");
    fill(place, OwnedTensor(tensor));
    const std::optional<uintptr_t> home = probe_.tensors[place].home;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    slot.value.home = home ? reinterpret_cast<const void*>(*home) : slot.value.view.data;
    return slot.value;
  }

  // Before any step, which may replace what an earlier pass of a loop has left at its home.
  void find_origins_of_inputs() {
    std::set<int32_t> made;
    for (const Probe::Step& step : probe_.steps) {
      for (const int32_t place : step.inputs) {
        if (probe_.tensors[place].input == Probe::kNone || made.contains(place)) continue;
        held(place);
        find_origins_of_copy(slots_[place].value);
        made.insert(place);
      }
      made.insert(step.outputs.begin(), step.outputs.end());
    }
  }

  void note_lost_outcomes() {
    for (const Probe::Step& step : probe_.steps) {
      for (const int32_t place : step.outputs) {
        if (!probe_.tensors[place].is_lost) continue;
        Value value = held(place);
        Values::instance().identify(value, false);
        if (value.has_origins()) Recorder::instance().unwatched(kLostOutcomes, true);
      }
    }
  }

  void recompute(std::span<const Probe::Step> steps) {
    std::set<int32_t> missing;
    for (const Probe::Step& step : steps) {
      for (const auto* places : {&step.inputs, &step.outputs})
        std::copy_if(places->begin(), places->end(), std::inserter(missing, missing.end()),
                     [&](int32_t place) { return probe_.tensors[place].input == Probe::kNone; });
    }
    if (missing.empty()) return;
    std::vector<void*> inputs;
    for (int32_t place = 0; place < std::ssize(slots_); ++place) {
      if (probe_.tensors[place].input == Probe::kNone) {
        slots_[place].tensor.reset();
      } else {
        held(place);
        inputs.push_back(slots_[place].tensor.get());
      }
    }
    const std::vector<int32_t> wanted(missing.begin(), missing.end());
    try {
      std::vector<OwnedTensor> results = kernel_.recomputer.run(inputs, wanted);
      for (size_t index = 0; index < wanted.size(); ++index) fill(wanted[index], std::move(results[index]));
    } catch (const Error& error) {
      note_failure(error.what());
    }
  }

  std::shared_ptr<TrackedStorage>& storage_at(int32_t place) {
    const int32_t root = probe_.tensors[place].alias_of;
    return slots_[root != Probe::kNone ? root : place].value.storage;
  }

  // Leaves out those that are not at hand.
  void gather(std::span<const int32_t> places, std::vector<Value>& values) {
    for (const int32_t place : places) {
      if (probe_.tensors[place].input != Probe::kNone) held(place);
      if (!slots_[place].tensor) continue;
      values.push_back(slots_[place].value);
      values.back().storage = storage_at(place);
    }
  }

  void scatter(std::span<const int32_t> places, std::span<Value> values) {
    for (size_t index = 0; const int32_t place : places) {
      if (slots_[place].tensor) storage_at(place) = std::move(values[index++].storage);
    }
  }

  // Where all is finite, an op needs no inputs, and its outputs have been checked.
  void take_finite(const Probe::Step& step, const Place& place) {
    healths_.clear();
    for (const int32_t output : step.outputs) {
      if (!probe_.tensors[output].is_checked) continue;
      outputs_.push_back(slots_[output].value);
      healths_.push_back(slots_[output].health);
    }
    outputs_.empty() ? void(++unseen_) : Values::instance().passed(place, outputs_, healths_);
  }

  // The comparison may have been in an earlier probe.
  bool takes_tainted_outcome(const Probe::Step& step) {
    if (!step.site.takes_outcome || !Values::instance().holds_origins()) return false;
    return std::ranges::any_of(step.inputs, [&](int32_t place) {
      if (probe_.tensors[place].input == Probe::kNone) return false;
      Value value = held(place);
      Values::instance().identify(value, false);
      return value.has_origins() && !is_inexact(value.view.dtype);
    });
  }

  // To hold the variable too would make TensorFlow copy it for each write.
  void note_unread_sum(const OpType& type, int32_t term) {
    const Probe::Tensor& tensor = probe_.tensors[term];
    if (!is_inexact(tensor.type.dtype) || tensor.input == Probe::kNone) return;
    const Health health = tensor.is_checked ? slots_[term].health : check(held(term).view, {.threads = 1});
    if (type.may_overflow_by(tensor.type.dtype, health.largest))
      Recorder::instance().unwatched(kUnreadSum, true);
  }

  void take(const Probe::Step& step) {
    const OpSite& site = step.site;
    if (site.type->arithmetic == OpType::kAdds && step.outputs.empty() && !step.inputs.empty())
      note_unread_sum(*site.type, step.inputs.back());
    if (site.is_idle_when_finite() && !Values::instance().holds_origins()) return;
    inputs_.clear();
    outputs_.clear();
    if (site.type->kind == OpType::kComputes && !is_suspect_ && !is_full_) {
      if (!takes_tainted_outcome(step)) return take_finite(step, site.place);
      recompute({&step, 1});
    }
    gather(step.inputs, inputs_);
    gather(step.outputs, outputs_);
    gather(step.variables_after, outputs_);
    if (!site.function.empty()) return check_call(site, inputs_, outputs_);
    if (site.type->kind == OpType::kComputes && outputs_.empty() && !step.outputs.empty()) return;
    Place place = site.place;
    if (probe_.is_in_loop) place.iteration = {api.TF_GetIterId(context_)};
    follow(site, place, inputs_, outputs_);
    scatter(step.inputs, inputs_);
    scatter(step.outputs, outputs_);
  }

  Kernel& kernel_;
  const Probe& probe_;
  void* context_;
  std::vector<Slot> slots_;
  const bool is_full_ = Recorder::instance().level() == Level::kFull;
  bool is_suspect_ = false;
  int64_t unseen_ = 0;
  std::vector<Value> inputs_;
  std::vector<Value> outputs_;
  std::vector<Health> healths_;
};

void* create_kernel(void* construction) {
  int64_t number = -1;
  api.TF_OpKernelConstruction_GetAttrInt64(construction, "probe", &number, status());
  const std::lock_guard lock(kernels_mutex);
  return has_failed() || number < 0 || number >= std::ssize(kernels) ? nullptr : &kernels[number];
}

void run_kernel(void* kernel, void* context) try {
  if (kernel != nullptr && Recorder::instance().is_recording())
    Run(*static_cast<Kernel*>(kernel), context).go();
} catch (const std::exception& error) {
  note_failure(error.what());
}

}  // namespace

int64_t enrol(Probe probe) {
  const std::lock_guard lock(kernels_mutex);
  kernels.emplace_back(std::move(probe));
  return std::ssize(kernels) - 1;
}

void register_probe(CheckCall given) {
  check_call = given;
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
