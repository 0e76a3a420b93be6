#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "whynan/tensor/dtype.h"

// What adapters report of a step. Statistics come from a fixed sample of each parameter's elements, so their
// time and memory do not grow with the model.
namespace whynan::training {

// Every `stride`th element, in the order of memory.
struct Picks {
  int64_t count = 0;
  int64_t stride = 1;
};
// For one of so many parameters.
Picks picks_of(int64_t elements, int64_t parameters);

// How an optimizer moves one parameter, as far as it says.
struct UpdateRule {
  enum Family : uint8_t { kOther, kMomentum, kAdaptive };
  Family family = kOther;
  double rate = 0;
  double first_decay = 0;  // the momentum, or Adam's first beta
  double second_decay = 0;
  double epsilon = 0;
  double weight_decay = 0;
  bool rounds_plainly = false;  // it is known not to round at random, nor to carry its errors along
};

struct Parameter {
  uint64_t id = 0;  // never used again for another
  std::string name;
  DType dtype = DType::kUnknown;
  int64_t elements = 0;
  int64_t picked = 0;
  UpdateRule rule;
  bool has_gradient = false;
  bool is_replicated = false;  // see ParameterSummary
  bool is_sharded = false;

  // How many elements each picked one stands for.
  [[nodiscard]] double weight() const { return static_cast<double>(elements) / static_cast<double>(picked); }
};

// The picked elements of an optimizer's parameters, one parameter after another. The last three may be empty.
struct Sample {
  std::span<const Parameter> parameters;
  std::span<const double> before;
  std::span<const double> after;     // empty if only the gradient of a jump is known
  std::span<const double> gradient;  // as the optimizer got it
  std::span<const double> taken;     // as the backward passes left it, before any clipping
  std::span<const double> stale;     // as it was before them
  std::span<const double> intended;  // the update before it was rounded, where the runtime shows that

  // Calls `visit(parameter, first)`, with the place of its first element.
  template <class Visit>
  void for_each(const Visit& visit) const {
    size_t first = 0;
    for (const Parameter& parameter : parameters) {
      visit(parameter, first);
      first += parameter.picked;
    }
  }
  // Estimated for the whole parameters.
  [[nodiscard]] double norm(std::span<const double> values) const;
  [[nodiscard]] double distance(std::span<const double> values, std::span<const double> others) const;
};

// One step of one optimizer.
struct Step {
  int64_t number = 0;  // as the recorder counts
  std::optional<double> loss;
  double rate = 0;
  const Sample* sample = nullptr;  // all its values are finite
  std::vector<double> slope;       // with both: the gradient of this step's loss alone
};

bool is_zero(std::span<const double> values);
// It is not 0, unless they all are.
uint32_t hash_of(std::span<const double> values);

}  // namespace whynan::training
