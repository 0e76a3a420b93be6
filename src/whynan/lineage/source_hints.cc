#include "whynan/lineage/source_hints.h"

#include <algorithm>
#include <cctype>

#include "whynan/libraries/libraries.h"

namespace whynan {
namespace {

bool has_role(LibraryRole role, const Frame& frame) {
  return Libraries::instance().has_role(role, frame.file, frame.function);
}

bool runs_through(LibraryRole role, const Stack& stack) {
  return std::ranges::any_of(stack.frames, [&](const Frame& frame) { return has_role(role, frame); });
}

// In torch, only the optimizers that derive from its own report their weights.
bool reports_its_weights(const Stack& stack) {
  const auto is_in_torch_optimizer = [](const Frame& frame) {
    return Libraries::instance().is_in_package(frame.file, "torch") &&
           has_role(LibraryRole::kOptimizer, frame);
  };
  return stack.role == Role::kOptimizer &&
         (stack.runtime != Runtime::kTorch || std::ranges::any_of(stack.frames, is_in_torch_optimizer));
}

bool is_silenced(const Frame& frame) {
  std::string packed;
  for (const char letter : frame.source) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isspace(byte) == 0) packed += static_cast<char>(std::tolower(byte));
  }
  const size_t comment = packed.find('#');
  return comment != std::string::npos && packed.find("whynan:ignore", comment) != std::string::npos;
}

}  // namespace

SiteHints hints_from(const Stack& stack) {
  return {.silenced = std::any_of(stack.frames.begin(), stack.frames.end(), is_silenced) ||
                      runs_through(LibraryRole::kDryRun, stack),
          .names_infinity = stack.source.writes_infinity,
          .names_nan = stack.source.writes_nan,
          .loads_weights = stack.role == Role::kLoading,
          .validates = !stack.frames.empty() && has_role(LibraryRole::kValidator, stack.frames.front()),
          .in_optimizer = reports_its_weights(stack),
          .in_density = runs_through(LibraryRole::kDensity, stack)};
}

}  // namespace whynan
