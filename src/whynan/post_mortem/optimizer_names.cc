#include "whynan/post_mortem/optimizer_names.h"

#include <cmath>
#include <map>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/base/words.h"
#include "whynan/scan/values.h"

namespace whynan::post_mortem {
namespace {

using weights::StoredTensor;

constexpr size_t kComparedValues = 65536;
// A match is this many deviations from chance, and this many times as good as the next.
constexpr double kMatchDeviations = 4;
constexpr double kMatchOverNext = 2;

// optimizer.state.3.exp_avg is {"optimizer.state.", 3, "exp_avg"}.
struct StateKey {
  std::string_view prefix;
  int64_t index = 0;
  std::string_view slot;
};

std::optional<StateKey> state_key(std::string_view key) {
  const size_t slot = key.rfind('.') + 1;
  if (slot < 2) return {};
  const size_t index = key.rfind('.', slot - 2) + 1;
  const std::string digits(key.substr(index, slot - 1 - index));
  if (!key.substr(0, index).ends_with("state.") || digits.empty() || digits.size() > 9 ||
      digits.find_first_not_of("0123456789") != std::string::npos)
    return {};
  return StateKey{key.substr(0, index), std::stoll(digits), key.substr(slot)};
}

const StoredTensor* tensor_named(const Saved& saved, std::string_view key) {
  const auto found = std::ranges::find(saved.listing->tensors, key, &StoredTensor::key);
  return found == saved.listing->tensors.end() ? nullptr : &*found;
}

std::vector<const StoredTensor*> parameters_of(const Saved& saved) {
  std::vector<const StoredTensor*> parameters;
  for (const StoredTensor& tensor : saved.listing->tensors) {
    if (is_inexact(tensor.dtype) && !is_optimizer_state(tensor.file, tensor.key) && !state_key(tensor.key) &&
        !tensor.key.starts_with("callbacks.") && !mentions(tensor.key, {"running"}))
      parameters.push_back(&tensor);
  }
  return parameters;
}

std::vector<double> first_values(const StoredTensor& tensor) {
  std::vector<double> values;
  scan::read_runs(tensor, [&](const scan::ValueRun& run) {
    for (int64_t at = 0; at < run.count && values.size() < kComparedValues; ++at)
      values.push_back(run.at(at));
    return values.size() < kComparedValues;
  });
  return values;
}

// A parameter has lately moved against the sign of its own momentum, and of no other's.
const StoredTensor* match_by_movement(const StateKey& state, const Saved& before, const Saved& after) try {
  const std::string stem = std::string(state.prefix) + std::to_string(state.index);
  const StoredTensor* momentum = tensor_named(after, stem + ".exp_avg");
  if (momentum == nullptr) momentum = tensor_named(after, stem + ".momentum_buffer");
  if (momentum == nullptr) return nullptr;
  const std::vector<double> slope = first_values(*momentum);
  const auto sign = [](double value) { return value > 0 ? 1 : value < 0 ? -1 : 0; };
  const StoredTensor* best = nullptr;
  std::vector<double> best_values;
  double best_score = 0;
  double next_score = 0;
  for (const StoredTensor* parameter : parameters_of(after)) {
    if (parameter->shape != momentum->shape) continue;
    const StoredTensor* earlier = tensor_named(before, parameter->key);
    if (earlier == nullptr) continue;
    std::vector<double> now = first_values(*parameter);
    const std::vector<double> then = first_values(*earlier);
    // Tied weights are saved under each of their names.
    if (now.size() != slope.size() || then.size() != slope.size() || now == best_values) continue;
    double agreement = 0;
    double compared = 0;
    for (size_t at = 0; at < slope.size(); ++at) {
      const int vote = sign(then[at] - now[at]) * sign(slope[at]);
      agreement += vote;
      compared += std::abs(vote);
    }
    const double score = agreement / std::sqrt(std::max(compared, 1.0));
    next_score = std::max(next_score, std::min(score, best_score));
    if (score <= best_score) continue;
    best = parameter;
    best_score = score;
    best_values = std::move(now);
  }
  return best_score >= std::max(kMatchDeviations, kMatchOverNext * next_score) ? best : nullptr;
} catch (const Error&) {
  return nullptr;
}

// The only one of its shape; or the one in its place, if a file that keeps the model's order has the same
// list of shapes.
const StoredTensor* match_by_shape(const StateKey& state, const Saved& saved, const Shape& shape) {
  const std::vector<const StoredTensor*> parameters = parameters_of(saved);
  if (std::ranges::count(parameters, shape, &StoredTensor::shape) == 1)
    return *std::ranges::find(parameters, shape, &StoredTensor::shape);
  std::map<int64_t, const StoredTensor*> states;
  for (const StoredTensor& tensor : saved.listing->tensors) {
    const std::optional<StateKey> other = state_key(tensor.key);
    if (other && other->prefix == state.prefix && other->slot == state.slot) states[other->index] = &tensor;
  }
  if (states.size() != parameters.size()) return nullptr;
  for (size_t at = 0; const auto& [index, tensor] : states) {
    const StoredTensor& parameter = *parameters[at];
    if (std::cmp_not_equal(index, at++) || tensor->shape != parameter.shape ||
        parameter.file.extension() == ".safetensors")
      return nullptr;
  }
  return parameters[static_cast<size_t>(state.index)];
}

}  // namespace

std::string OptimizerNames::name_of(const Saved& saved, const std::string& key) const {
  const std::optional<StateKey> state = state_key(key);
  const StoredTensor* tensor = state ? tensor_named(saved, key) : nullptr;
  if (tensor == nullptr || tensor->shape.empty()) return key;
  // The last checkpoints may be too disturbed to tell, and in the first the weights move the most.
  const StoredTensor* parameter = nullptr;
  if (finite_.size() >= 2) parameter = match_by_movement(*state, *finite_[0], *finite_[1]);
  if (parameter == nullptr && finite_.size() > 2)
    parameter = match_by_movement(*state, *finite_[finite_.size() - 2], *finite_.back());
  if (parameter == nullptr) parameter = match_by_shape(*state, saved, tensor->shape);
  return parameter == nullptr ? key : std::string(state->slot) + " of " + parameter->key;
}

}  // namespace whynan::post_mortem
