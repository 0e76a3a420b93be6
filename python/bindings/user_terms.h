#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

void bind_user_terms(nanobind::module_& module);

}  // namespace whynan::python
