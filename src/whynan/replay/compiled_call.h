#pragma once

#include "whynan/record/recorder.h"
#include "whynan/replay/replay_cache.h"

namespace whynan {

// One call of a compiled program, after it has run. There is one implementation for each way in which the
// recorder knows tensors: InPlaceCall and ValueCall.
class CompiledCall {
 public:
  using Origins = ReplayCache::Origins;

  // A value inside the call that was checked, and was not finite.
  struct Trip {
    int64_t probe = 0;
    ValueClass kind = kNan;
  };

  CompiledCall(const CompiledCall&) = delete;
  CompiledCall& operator=(const CompiledCall&) = delete;
  virtual ~CompiledCall() = default;

  [[nodiscard]] bool gives_non_finite() const;
  [[nodiscard]] bool takes_only_masks() const;
  [[nodiscard]] virtual std::vector<ReplayCache::Input> spot_check_inputs() const = 0;

  // Enters the call as one op. It comes before the outputs get their origins.
  virtual void record() = 0;
  // `origins` has one for each class of value in that output.
  virtual void inherit(size_t output, const Origins& origins) = 0;
  // The same from a twin, element by element where the two are alike.
  virtual void inherit(size_t output, const Operand& twin) = 0;
  // These outputs are what one op has made of `sources`. What those do not explain is born there.
  virtual void follow(const Place& op, std::span<const Operand> sources, std::span<const size_t> outputs) = 0;

  Place place;
  std::span<Operand> inputs;
  std::vector<OriginPtr> taken;  // the origins in the inputs
  std::span<Operand> outputs;    // each with its health
  std::vector<Trip> trips;
  bool is_flagged = false;  // the adapter has seen trouble in some other way
  int64_t variant = 0;      // tells apart the calls from one line that run other ops

 protected:
  CompiledCall() = default;
};

std::vector<OriginPtr> origins_in(std::span<const Operand> tensors);
// One for each class that the tensor holds.
CompiledCall::Origins origins_by_class(const Operand& tensor);
bool are_masks(std::span<const OriginPtr> origins);

}  // namespace whynan
