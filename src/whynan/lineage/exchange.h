#pragma once

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_call.h"

// One rank's side of a collective. Analysis joins the sides.
namespace whynan {

// Enters what a call, whose sources are found, sends, and leaves a receipt in each of its outputs.
void note_exchange(OpCall& call, Ledger& ledger);

// Some backends receive into memory of their own, and copy from there when the program waits.
void note_delivery(const OpCall& call);

// An op has put values with origins of their own where a collective's were.
void note_overwrite(const Operand& output);

// The receipt for one element of a tensor; null if no collective filled it.
const Receipt* receipt_for(const Operand& tensor, size_t position);

}  // namespace whynan
