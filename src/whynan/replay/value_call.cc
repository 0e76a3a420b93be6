#include "whynan/replay/value_call.h"

namespace whynan {
namespace {

Value value_of(const Operand& operand) {
  if (operand.storage == nullptr) return {.view = operand.view, .is_literal = true};
  return {.view = operand.view, .storage = tracked(operand).shared_from_this()};
}

}  // namespace

std::vector<CompiledCall::Trip> trips_among(std::span<const Value> probes) {
  std::vector<CompiledCall::Trip> trips;
  for (int64_t index = 0; index < std::ssize(probes); ++index) {
    const Health health = check_if_inexact(probes[index].view);
    for (const ValueClass kind : kBadClasses) {
      if (holds(health, kind)) trips.push_back({index, kind});
    }
  }
  return trips;
}

Operand operand_of(Value& value) {
  Values::instance().identify(value);
  return {.view = value.view, .storage = value.storage.get(), .storage_bytes = value.bytes()};
}

ValueCall::ValueCall(const Place& call, std::span<Value> arguments, std::span<Value> results)
    : values_(results) {
  for (Value& input : arguments) {
    input_list_.push_back(operand_of(input));
    if (!input.has_origins()) continue;
    // Under the lock, since other threads may use the same value.
    for (const OriginPtr& origin : Values::instance().origins_of(input)) {
      if (origin && holds(check_if_inexact(input.view), origin->value_class)) taken.push_back(origin);
    }
  }
  for (const Value& output : results) {
    output_list_.push_back(
        {.view = output.view, .storage_bytes = output.bytes(), .health = check_if_inexact(output.view)});
  }
  place = call;
  inputs = input_list_;
  outputs = output_list_;
}

std::vector<ReplayCache::Input> ValueCall::spot_check_inputs() const {
  std::vector<ReplayCache::Input> views;
  for (const Operand& input : inputs) views.push_back({input.view});
  return views;
}

void ValueCall::inherit(size_t output, const Origins& origins) {
  Values::instance().inherit(values_[output], origins);
  outputs[output].storage = values_[output].storage.get();
}

void ValueCall::inherit(size_t output, const Operand& twin) {
  Value original = value_of(twin);
  Values::instance().inherit(values_[output], original);
  outputs[output].storage = values_[output].storage.get();
}

void ValueCall::follow(const Place& op, std::span<const Operand> sources, std::span<const size_t> which) {
  std::vector<Value> from;
  for (const Operand& source : sources) from.push_back(value_of(source));
  std::vector<Value> made;
  for (const size_t index : which) made.push_back(values_[index]);
  Values::instance().observe(op, from, made);
  for (size_t index = 0; index < which.size(); ++index) {
    values_[which[index]].storage = made[index].storage;
    outputs[which[index]].storage = made[index].storage.get();
  }
}

}  // namespace whynan
