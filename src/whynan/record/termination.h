#pragma once

namespace whynan {

// If SIGTERM would end this process at once, has `save` run first, on a thread of its own. The process then
// dies of the signal as it would have. A handler of the program's own, now or later, takes precedence.
void before_termination(void (*save)());

}  // namespace whynan
