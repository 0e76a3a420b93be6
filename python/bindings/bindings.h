#pragma once

#include <nanobind/nanobind.h>

namespace whynan::python {

void bind_graph(nanobind::module_& module);
void bind_health(nanobind::module_& module);
void bind_capture(nanobind::module_& module);
void bind_debug_ops(nanobind::module_& module);
void bind_dump_files(nanobind::module_& module);
void bind_grpc(nanobind::module_& module);
void bind_inspect(nanobind::module_& module);

}  // namespace whynan::python
