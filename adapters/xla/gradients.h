#pragma once

#include <span>

#include "whynan/record/value_table.h"

// Reports JAX's gradients to the TrainingTracker, and shows lineage the harm that it finds. The tracker's
// functions of the same names say what each fact means.
namespace whynan::xla {

using ValueList = std::span<Value* const>;

void weights_are(int64_t site, std::span<const Value> weights);
void gradient_began(int64_t site, ValueList weights, uint32_t stack);
// So many in a row, whose weights nobody looked at.
void gradients_began(int64_t site, int64_t times);
void loss_seen(Value& loss, double scale, uint32_t stack);
void tensor_tested(Value& tensor, uint32_t stack);
void weight_moved(Value& sum, uint32_t stack);
void call_returned(ValueList results);
void no_gradient_follows();

bool is_undecided();
bool is_bad_loss(Value& tensor);

}  // namespace whynan::xla
