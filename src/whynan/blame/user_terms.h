#pragma once

#include "whynan/trace/journal.h"

// Steps and places as the user of a trainer knows them.
namespace whynan {

// What the trainer's charts call a step of that process. Absent if no trainer has said.
std::optional<int64_t> chart_step_of(const Journal& journal, std::optional<int64_t> step);
// That, or else the step itself. Every text for the user has this one.
int64_t shown_step(const Journal& journal, int64_t step);

// The line of a library's model that the op ran in, if the program's own line only calls that model; else
// the same as Stack::user_frame.
const Frame* model_frame(const Stack& stack);
// As `place`, for that frame.
std::string model_place(const Stack& stack);

}  // namespace whynan
