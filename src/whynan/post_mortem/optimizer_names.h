#pragma once

#include "whynan/post_mortem/saved.h"

namespace whynan::post_mortem {

// PyTorch saves an optimizer's state under numbers, as in state.3.exp_avg. This finds their parameters.
class OptimizerNames {
 public:
  // Finite checkpoints of one run, in step order. There may be none.
  explicit OptimizerNames(std::span<const Saved* const> finite) : finite_(finite) {}

  // "exp_avg of fc.weight" for such a key of `saved`, or the key itself.
  [[nodiscard]] std::string name_of(const Saved& saved, const std::string& key) const;

 private:
  std::span<const Saved* const> finite_;
};

}  // namespace whynan::post_mortem
