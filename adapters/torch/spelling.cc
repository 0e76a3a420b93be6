#include "spelling.h"

namespace whynan::torch_adapter {

const char* spell_call(void*) { return nullptr; }

}  // namespace whynan::torch_adapter
