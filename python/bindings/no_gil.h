#pragma once

#include <nanobind/nanobind.h>

#include "released_gil.h"

namespace whynan::python {

// A rerun calls Python while it holds the recorder's lock, so nobody may wait for that lock with the GIL.
using NoGil = nanobind::call_guard<ReleasedGil>;

}  // namespace whynan::python
