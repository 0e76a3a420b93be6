#pragma once

#include <array>
#include <map>

#include "whynan/lineage/op_call.h"
#include "whynan/record/repro/batch_labels.h"

namespace whynan {

// Carries BatchLabels to where a forward pass needs them: the names to later passes, and the indices through
// the ops that prepare a batch.
class BatchFollower {
 public:
  // For a forward op that has read nothing of the model.
  void see_preparation(const OpCall& call, std::string_view op);
  [[nodiscard]] DatasetIndices indices_of(const Operand& input) const;
  // Empty if that input is no argument of the model's.
  std::string name_of(const OpCall& call, const Operand& input);

 private:
  // By storage. The older half is dropped whenever the newer is full.
  std::array<std::unordered_map<uint64_t, DatasetIndices>, 2> prepared_;
  std::map<std::pair<uint32_t, size_t>, std::string> names_;  // by site and input
};

// The rows that hold a value of that class, if `tensor` is `row_count` equal parts. Empty if more than half
// do, since no row is to blame then.
Shape bad_rows(const TensorView& tensor, int64_t row_count, ValueClass kind);

}  // namespace whynan
