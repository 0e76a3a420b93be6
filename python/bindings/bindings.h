#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

void bind_health(nanobind::module_& module);
void bind_capture(nanobind::module_& module);

}  // namespace whynan::python
