#pragma once

#include "whynan/post_mortem/saved.h"

namespace whynan::post_mortem {

struct Grown {
  const TensorRow* row = nullptr;  // in the last checkpoint
  size_t first = 0;                // the checkpoint after which it began to grow
  double from = 0;
  bool is_state = false;  // of an optimizer
  // The checkpoint by which a weight had grown more than any training explains.
  std::optional<size_t> ruined;

  [[nodiscard]] double ratio() const { return row->health.largest / from; }
};

// The tensors whose largest magnitude had grown by the last of these checkpoints: weights first, the greatest
// growth first.
std::vector<Grown> find_drift(std::span<const Saved* const> finite);

}  // namespace whynan::post_mortem
