#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace whynan::shadow {

// The modules of a model, by the error that each causes in its result if it alone is narrow.
struct Ranking {
  std::vector<size_t> order;   // the worst first
  std::vector<double> errors;  // by module
  double error = 0;            // with all of them narrow
  size_t kept = 0;             // how many of the worst have to stay wide
  double error_after = 0;
};

// Runs the model with those modules narrow. Empty if that fails.
using ErrorWith = std::function<std::optional<double>(std::span<const size_t> narrow)>;

// Empty if a module cannot be run narrow.
std::optional<Ranking> rank_by_error(size_t modules, const ErrorWith& error_with);

}  // namespace whynan::shadow
