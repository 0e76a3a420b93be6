#pragma once

#include <ATen/record_function.h>

namespace whynan::torch_adapter {

// torch turns our key off while __torch_dispatch__ runs, which hides what a tensor subclass such as DTensor,
// or a dispatch mode, really computes. While this lives, the next such handler runs with the key on.
class InsidePythonDispatch {
 public:
  explicit InsidePythonDispatch(c10::DispatchKeySet keys) {
    if (keys.has(c10::DispatchKey::Python)) begin();
  }
  InsidePythonDispatch(const InsidePythonDispatch&) = delete;
  InsidePythonDispatch& operator=(const InsidePythonDispatch&) = delete;
  ~InsidePythonDispatch() {
    if (was_expected_) end();
  }

 private:
  void begin();
  void end() const;

  std::optional<bool> was_expected_;
  at::CallbackHandle callback_ = 0;
};

}  // namespace whynan::torch_adapter
