#include "bindings.h"
#include "user_terms.h"

NB_MODULE(_core, module) {
  // Hooks hold our objects until the process ends.
  nanobind::set_leak_warnings(false);
  module.attr("version") = WHYNAN_VERSION;
  whynan::python::bind_proxies(module);
  whynan::python::bind_followed_calls(module);
  whynan::python::bind_threads(module);
  whynan::python::bind_graph(module);
  whynan::python::bind_health(module);
  whynan::python::bind_libraries(module);
  whynan::python::bind_probe_planner(module);
  whynan::python::bind_capture(module);
  whynan::python::bind_kernel_runs(module);
  whynan::python::bind_values(module);
  whynan::python::bind_replay(module);
  whynan::python::bind_shadow(module);
  whynan::python::bind_tensorflow(module);
  whynan::python::bind_training(module);
  whynan::python::bind_training_health(module);
  whynan::python::bind_user_terms(module);
  whynan::python::bind_xla(module);
  whynan::python::bind_debug_ops(module);
  whynan::python::bind_dump_files(module);
  whynan::python::bind_grpc(module);
  whynan::python::bind_inspect(module);
  whynan::python::bind_onnx(module);
  whynan::python::bind_tables(module);
}
