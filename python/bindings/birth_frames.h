#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

void bind_birth_frames(nanobind::module_& module);

}  // namespace whynan::python
