#include "bindings.h"

NB_MODULE(_core, module) { whynan::python::bind_health(module); }
