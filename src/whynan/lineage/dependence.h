#pragma once

#include "whynan/lineage/byte_set.h"
#include "whynan/lineage/op_call.h"

// Which elements of an op's output depend on marked elements of its inputs, where the values do not show it.
// In doubt, none does.
namespace whynan {

struct MarkedInput {
  size_t operand = 0;
  const ByteSet* bytes = nullptr;  // of its storage
  bool is_whole = false;           // every element of the operand is marked
  bool is_computed = false;        // the marked values are results, whose size may matter, as a mask's does
};

// As bytes of the output's storage. Adds about the number of elements that it has looked at to `work`.
ByteSet dependent_bytes(const OpCall& call, std::span<const MarkedInput> marked, size_t output,
                        int64_t& work);

}  // namespace whynan
