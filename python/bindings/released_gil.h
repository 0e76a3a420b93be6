#pragma once

#include <Python.h>
#include <unistd.h>

namespace whynan {

// Lets go of the GIL while it lives. PyTorch's adapter uses it too.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // Python is ending, and unwinds each daemon thread that asks for the GIL. In a destructor that would
      // abort the process, so the thread waits for the end, as it does from Python 3.14 on.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace whynan
