#include "calls.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "gradients.h"
#include "whynan/lineage/intent.h"

namespace whynan::xla {
namespace {

thread_local bool has_ended = false;

bool is_finite(const Value& value) { return !check_if_inexact(value.view).has_non_finite(); }

bool holds_computed_value(Value& value) {
  return std::ranges::any_of(Values::instance().origins_of(value), [](const OriginPtr& origin) {
    return origin && intent_of(*origin) == Intent::kComputed;
  });
}

// Truth values or indices that a NaN has decided.
bool is_decided(Value& value) {
  if (is_inexact(value.view.dtype)) return false;
  Values::instance().identify(value, false);
  return value.has_origins();
}

uintptr_t home_of(const Value& value) { return reinterpret_cast<uintptr_t>(value.home); }

void count_gradients(const Program& program) {
  for (const auto& [site, times] : program.gradients) {
    gradients_began(site, times);
    Recorder::instance().with_training(
        [&, site = site](TrainingTracker& training) { training.gradient_ended(site, program.updates); });
  }
}

bool is_training_step(const Program& program) {
  return !program.gradients.empty() && !program.place.backward;
}

}  // namespace

Calls& Calls::instance() {
  static auto* const calls = new Calls;  // never destroyed: XLA's threads may outlast the interpreter
  return *calls;
}

Calls::Calls() {
  const auto unlock = [] {
    instance().mutex_.unlock();
    instance().samples_.mutex.unlock();
    instance().steps_.mutex.unlock();
  };
  pthread_atfork([] { std::lock(instance().mutex_, instance().samples_.mutex, instance().steps_.mutex); },
                 unlock, unlock);
}

void* Calls::handle(ffi::CallFrame* frame) noexcept {
  if (frame->extensions != nullptr && frame->extensions->type == ffi::kMetadataExtension) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataQuery*>(frame->extensions)->metadata;
    metadata.version = {sizeof(ffi::Version), nullptr, ffi::kMajorVersion, ffi::kMinorVersion};
    metadata.traits = 0;
    return nullptr;
  }
  Calls& calls = instance();
  if (!calls.watching_) return nullptr;
  try {
    const auto* number = static_cast<const ffi::Scalar*>(frame->attributes.items[0]);
    calls.check(*static_cast<const int64_t*>(number->value),
                {frame->arguments.items, static_cast<size_t>(frame->arguments.size)});
  } catch (const std::exception&) {
    whynan_api()->unwatched("calls of compiled JAX functions that whynan failed to check", true);
  }
  has_ended = true;
  return nullptr;
}

bool Calls::take_ended() { return std::exchange(has_ended, false); }

int64_t Calls::define(Program program) {
  const std::lock_guard lock(mutex_);
  programs_.push_back(std::move(program));
  return std::ssize(programs_) - 1;
}

const Program& Calls::program_of(int64_t number) {
  const std::lock_guard lock(mutex_);
  return programs_.at(static_cast<size_t>(number));
}

void Calls::check(int64_t number, std::span<ffi::Buffer* const> buffers) {
  const Program& program = program_of(number);
  // In an executable that another process compiled, the number stands for another program.
  const auto fits = [](const ffi::Buffer* buffer, DType dtype) {
    return dtype == DType::kUnknown || ffi::element_bytes(buffer->dtype) == info(dtype).size;
  };
  if (!std::ranges::equal(buffers, program.dtypes, fits))
    throw std::invalid_argument("compiled by another process");
  std::vector<Value> values;
  values.reserve(buffers.size());
  for (const ffi::Buffer* buffer : buffers) {
    const ShapeView shape(buffer->dims, static_cast<size_t>(buffer->rank));
    values.push_back({{buffer->data, program.dtypes[values.size()], shape}, buffer->data});
  }
  if (samples_.is_sampled(number)) samples_.keep(number, std::span(values).first(program.shapes.size()));
  steps_.keep(number, values);
  check_values(number, values, false);
}

void Calls::check_copies(int64_t number, std::span<Value> values) {
  if (values.size() != program_of(number).dtypes.size())
    throw std::invalid_argument("not this program's values");
  check_values(number, values, true);
}

void Calls::check_values(int64_t number, std::span<Value> values, bool has_unique_homes) {
  const Program& program = program_of(number);
  const std::span<Value> ends = values.first(program.inputs + program.outputs);
  Trips tripped = trips_among(values.subspan(ends.size()));
  note_weights(program, ends.first(program.inputs), has_unique_homes);
  const bool decides = !program.gradients.empty() && is_undecided();
  if (!tripped.empty() || decides || !passes(program, ends.first(program.inputs), ends.last(program.outputs)))
    return keep_suspect(number, ends, std::move(tripped));
  count_gradients(program);
}

void Calls::passed(int64_t number, const std::vector<uintptr_t>& homes, const std::vector<double>& largest) {
  const Program& program = program_of(number);
  std::vector<Value> values;
  for (const Shape& shape : program.shapes) {
    const auto* home =
        reinterpret_cast<const void*>(homes.at(values.size()));  // NOLINT(performance-no-int-to-ptr)
    values.push_back({{nullptr, program.dtypes[values.size()], shape}, home});
  }
  const std::span<Value> inputs = std::span(values).first(program.inputs);
  const std::span<Value> outputs = std::span(values).last(program.outputs);
  note_weights(program, inputs, true);
  if (program.is_one_op && !moves_weight(program, inputs))
    return Values::instance().observe(program.place, inputs, outputs);
  std::vector<Health> healths;
  for (Value& output : outputs) {
    healths.push_back({.known = Health::kCount | Health::kFlags, .count = element_count(output.view.shape)});
    if (is_training_step(program)) output.home = nullptr;  // nothing will ask for it
  }
  for (size_t index = 0; index < program.telling.size(); ++index) {
    if (!is_inexact(outputs[program.telling[index]].view.dtype)) continue;
    healths[program.telling[index]].known = Health::kChecked;
    healths[program.telling[index]].largest = largest.at(index);
  }
  Values::instance().passed(program.place, outputs, healths);
  if (program.ops > 1) Recorder::instance().count_ops(program.ops - 1);
  count_gradients(program);
}

void Calls::note_weights(const Program& program, std::span<const Value> inputs, bool has_unique_homes) {
  if (program.place.backward && !program.gradients.empty()) {
    std::vector<uintptr_t> homes(inputs.size());
    std::ranges::transform(inputs, homes.begin(), home_of);
    set_weights(std::move(homes));
  }
  if (program.weights.empty()) return;
  std::vector<Value> weights;
  weights.reserve(program.weights.size());
  for (const size_t index : program.weights) {
    weights.push_back(inputs[index]);
    if (has_unique_homes) weights.back().view.data = nullptr;
  }
  weights_are(program.gradients.at(0).first, weights);
}

bool Calls::moves_weight(const Program& program, std::span<const Value> inputs) {
  return program.adds &&
         std::ranges::any_of(inputs, [&](const Value& input) { return is_weight(home_of(input)); });
}

bool Calls::passes(const Program& program, std::span<Value> inputs, std::span<Value> outputs) {
  // A training step's outputs need no record. Small blocks that outlast it would keep the allocator from
  // giving the next step the same memory, which is still in the cache.
  if (is_training_step(program) && !Values::instance().holds_origins()) {
    std::vector<Value> homeless;
    homeless.reserve(program.telling.size());
    for (const size_t index : program.telling) homeless.push_back({outputs[index].view});
    return Values::instance().passes(program.place, homeless, program.ops);
  }
  // Only a replay knows what such an input is used for, as to pick a branch.
  if (!program.is_one_op && Values::instance().holds_origins() && std::ranges::any_of(inputs, is_decided))
    return false;
  if (!program.is_one_op || moves_weight(program, inputs))
    return Values::instance().passes(program.place, outputs, program.ops);
  if (!std::all_of(outputs.begin(), outputs.end(), is_finite)) return false;
  // Only a replay knows which op this is, and so whether it has replaced or clamped such a value.
  if (Values::instance().holds_origins() && std::any_of(inputs.begin(), inputs.end(), holds_computed_value))
    return false;
  Values::instance().observe(program.place, inputs, outputs);
  return true;
}

bool Calls::is_weight(uintptr_t home) {
  const std::lock_guard lock(mutex_);
  return std::binary_search(weights_.begin(), weights_.end(), home);
}

void Calls::set_weights(std::vector<uintptr_t> homes) {
  std::sort(homes.begin(), homes.end());
  const std::lock_guard lock(mutex_);
  weights_ = std::move(homes);
}

void Calls::keep_suspect(int64_t number, std::span<const Value> values, Trips tripped) {
  Suspect suspect{.program = number, .tripped = std::move(tripped)};
  for (const Value& value : values) {
    suspect.contents.emplace_back(static_cast<const char*>(value.view.data),
                                  static_cast<size_t>(value.bytes()));
    suspect.homes.push_back(home_of(value));
  }
  const std::lock_guard lock(mutex_);
  suspects_.push_back(std::move(suspect));
  has_suspects_ = true;
}

std::vector<Suspect> Calls::take_suspects() {
  const std::lock_guard lock(mutex_);
  has_suspects_ = false;
  return std::exchange(suspects_, {});
}

void Calls::set_watching(bool watching) {
  watching_ = watching;
  has_ended = false;
  take_suspects();
  set_weights({});
  samples_.clear();
  steps_.clear();
}

}  // namespace whynan::xla
