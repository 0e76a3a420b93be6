#pragma once

#include <Python.h>

namespace whynan::torch_adapter {

// The functions of sentinel.h, for whynan/_torch/sentinel.py.
PyMethodDef* sentinel_methods();

}  // namespace whynan::torch_adapter
