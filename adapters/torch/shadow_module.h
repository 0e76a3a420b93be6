#pragma once

#include <Python.h>

namespace whynan::torch_adapter {

// The functions of shadow.h, for Python.
PyMethodDef* shadow_methods();

}  // namespace whynan::torch_adapter
