#include "whynan/lineage/source_hints.h"

#include "whynan/base/words.h"

namespace whynan {
namespace {

// A library that learns a model's shapes runs it on unwritten tensors, and drops the results.
bool is_dry_run(const Frame& frame) {
  return frame.library && mentions(frame.function, {"inference"}) &&
         mentions(frame.function, {"shape", "metadata"});
}

bool is_silenced(const Frame& frame) {
  if (is_dry_run(frame)) return true;
  std::string packed;
  for (const char letter : frame.source) {
    const auto byte = static_cast<unsigned char>(letter);
    if (std::isspace(byte) == 0) packed += static_cast<char>(std::tolower(byte));
  }
  const size_t comment = packed.find('#');
  return comment != std::string::npos && packed.find("whynan:ignore", comment) != std::string::npos;
}

bool is_validator(const Frame& frame) {
  return frame.library && mentions(frame.function, {"check", "validate", "assert", "verify"});
}

bool is_density(const Frame& frame) {
  return frame.library && (frame.function == "log_prob" || frame.function == "kl_divergence");
}

}  // namespace

SiteHints hints_from(const Stack& stack) {
  return {.silenced = std::any_of(stack.frames.begin(), stack.frames.end(), is_silenced),
          .names_infinity = stack.source.writes_infinity,
          .names_nan = stack.source.writes_nan,
          .loads_weights = stack.role == Role::kLoading,
          .validates = !stack.frames.empty() && is_validator(stack.frames.front()),
          .in_optimizer = stack.role == Role::kOptimizer,
          .in_density = std::any_of(stack.frames.begin(), stack.frames.end(), is_density)};
}

}  // namespace whynan
