#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace whynan::python {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline nanobind::bytes bytes_of(std::string_view text) { return nanobind::bytes(text.data(), text.size()); }

inline nanobind::object text(std::string_view bytes) {
  return nanobind::steal(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"));
}

void bind_graph(nanobind::module_& module);
void bind_health(nanobind::module_& module);
void bind_capture(nanobind::module_& module);
void bind_kernel_runs(nanobind::module_& module);
void bind_debug_ops(nanobind::module_& module);
void bind_dump_files(nanobind::module_& module);
void bind_followed_calls(nanobind::module_& module);
void bind_grpc(nanobind::module_& module);
void bind_inspect(nanobind::module_& module);
void bind_libraries(nanobind::module_& module);
void bind_tables(nanobind::module_& module);
void bind_tensorflow(nanobind::module_& module);
void bind_threads(nanobind::module_& module);
void bind_onnx(nanobind::module_& module);
void bind_probe_planner(nanobind::module_& module);
void bind_proxies(nanobind::module_& module);
void bind_replay(nanobind::module_& module);
void bind_shadow(nanobind::module_& module);
void bind_training(nanobind::module_& module);
void bind_training_health(nanobind::module_& module);
void bind_values(nanobind::module_& module);
void bind_xla(nanobind::module_& module);

}  // namespace whynan::python
