#pragma once

#include "whynan/record/recorder.h"

namespace whynan {

// Is told of each op once it has been recorded, on the op's thread and under none of our locks. The op gave
// the births after number `older_births`. `call` is null for a runtime whose tensors never change.
using OpListener = void (*)(const WhynanCall* call, uint32_t stack, uint64_t older_births);
inline std::atomic<OpListener> op_listener = nullptr;

template <class Work>
void with_op_listener(const WhynanCall* call, uint32_t stack, Work record) {
  const OpListener listener = op_listener.load(std::memory_order_relaxed);
  const uint64_t older_births = listener != nullptr ? Recorder::instance().birth_count() : 0;
  record();
  if (listener != nullptr) [[unlikely]]
    listener(call, stack, older_births);
}

}  // namespace whynan
