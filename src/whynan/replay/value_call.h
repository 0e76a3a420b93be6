#pragma once

#include "whynan/record/values.h"
#include "whynan/replay/compiled_call.h"

namespace whynan {

// A call of a compiled program, in a runtime whose tensors never change.
class ValueCall final : public CompiledCall {
 public:
  ValueCall(const Place& call, std::span<Value> arguments, std::span<Value> results);

  [[nodiscard]] std::vector<ReplayCache::Input> spot_check_inputs() const override;
  void record() override {}  // the adapter has, if it passed; otherwise the replay's ops stand for it
  void inherit(size_t output, const Origins& origins) override;
  void inherit(size_t output, const Operand& twin) override;
  void follow(const Place& op, std::span<const Operand> sources, std::span<const size_t> which) override;

 private:
  std::span<Value> values_;  // the outputs
  std::vector<Operand> input_list_;
  std::vector<Operand> output_list_;
};

std::vector<CompiledCall::Trip> trips_among(std::span<const Value> probes);
// With the origins that are known of it. The value must outlast the operand.
Operand operand_of(Value& value);

}  // namespace whynan
