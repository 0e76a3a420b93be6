#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

void bind_followed_slots(nanobind::module_& module);

}  // namespace whynan::python
