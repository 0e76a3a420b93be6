#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

// The op callback of eager TensorFlow, and the functions that take its tensors.
void bind_tensorflow_eager(nanobind::module_& module);

}  // namespace whynan::python
