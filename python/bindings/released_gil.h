#pragma once

#include <Python.h>
#include <unistd.h>

namespace whynan {

// Once Python is ending, it unwinds each daemon thread that asks for the GIL. Our destructors would then
// abort the process, so the thread waits for the end, as it does from Python 3.14 on.
template <class Work>
auto wait_if_unwound(Work calls_python) {
  try {
    return calls_python();
  } catch (...) {
    for (;;) pause();
  }
}

// Lets go of the GIL while it lives. PyTorch's adapter uses it too.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    wait_if_unwound([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace whynan
