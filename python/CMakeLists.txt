find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(${PROJECT_SOURCE_DIR}/adapters/tensorflow adapters/tensorflow)

nanobind_add_module(_core NOSTRIP NB_DOMAIN whynan NB_SUPPRESS_WARNINGS
  bindings/birth_frames.cc
  bindings/capture.cc bindings/debug_ops.cc bindings/dump_files.cc bindings/followed_calls.cc
  bindings/graph.cc bindings/grpc.cc bindings/health.cc bindings/inspect.cc bindings/kernel_runs.cc bindings/libraries.cc
  bindings/module.cc bindings/onnx.cc bindings/probe_planner.cc bindings/replay.cc bindings/shadow.cc bindings/tables.cc
  bindings/tensorflow.cc bindings/tensorflow_eager.cc bindings/values.cc bindings/xla.cc ../adapters/xla/calls.cc
  ../adapters/xla/gradients.cc ../adapters/xla/samples.cc ../adapters/xla/steps.cc
  bindings/followed_slots.cc bindings/proxies.cc bindings/threads.cc bindings/training.cc
  bindings/training_health.cc bindings/user_terms.cc)
target_compile_definitions(_core PRIVATE WHYNAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE whynan_replay whynan_shadow whynan_debug_ops whynan_debug_server whynan_graph
  whynan_inspect whynan_models whynan_report whynan_tables whynan_tensorflow)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)  # where the CUDA module is
# RPATH, since RUNPATH would hide the interpreter's own folders, and so the newer C++ runtime of a conda environment.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
install(TARGETS _core LIBRARY DESTINATION whynan COMPONENT python)

# Python runs this as it starts, even one that does not get the PYTHONPATH of `whynan run`.
install(FILES whynan.pth DESTINATION . COMPONENT python)

# An adapter is built on first use, against the user's own framework.
install(DIRECTORY ${PROJECT_SOURCE_DIR}/adapters/torch DESTINATION whynan/_native/adapters COMPONENT python)
install(FILES bindings/released_gil.h DESTINATION whynan/_native/include/whynan COMPONENT python)
add_custom_target(whynan_package DEPENDS _core whynan_cli $<TARGET_NAME_IF_EXISTS:whynan_cuda>)
