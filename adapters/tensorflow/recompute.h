#pragma once

#include <mutex>

#include "c_api.h"
#include "probe.h"

namespace whynan::tf_adapter {

struct DeleteTensor {
  void operator()(void* tensor) const { api.TF_DeleteTensor(tensor); }
};
using OwnedTensor = std::unique_ptr<void, DeleteTensor>;

// Runs a probe's own graph, in a private session that is made when it is first needed and is never closed.
class Recomputer {
 public:
  explicit Recomputer(const Probe& probe) : probe_(probe) {}

  // `held` has the TF_Tensor of each input of the probe. Throws Error.
  std::vector<OwnedTensor> run(std::span<void* const> held, std::span<const int32_t> wanted);

 private:
  void open();

  const Probe& probe_;
  std::once_flag opened_;
  void* graph_ = nullptr;
  void* session_ = nullptr;
};

}  // namespace whynan::tf_adapter
