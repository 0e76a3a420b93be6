# What `find_package(whynan)` offers: the target whynan::whynan and these headers. All others are internal.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(public_layers whynan_debug_ops whynan_formats whynan_health whynan_tensor whynan_base)
set(public_headers base/error.h tensor/dtype.h tensor/tensor_view.h
  health/distribution.h health/health.h health/scan.h
  formats/tensorflow/event.h formats/tensorflow/tensor.h formats/tensorboard/event_file.h formats/tensorboard/summary.h
  formats/tfdbg/v1_dump.h formats/tfdbg/v2_reader.h formats/tfdbg/v2_records.h formats/tfdbg/v2_writer.h
  debug_ops/op_spec.h debug_ops/ops.h debug_ops/sinks.h
  # Internal, but included by those.
  base/file.h base/framing.h base/record_file.h)

add_library(whynan INTERFACE)
add_library(whynan::whynan ALIAS whynan)
target_link_libraries(whynan INTERFACE ${public_layers})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/whynan)
install(TARGETS whynan ${public_layers} EXPORT whynan COMPONENT library)
install(EXPORT whynan NAMESPACE whynan:: FILE whynanTargets.cmake DESTINATION ${package_folder} COMPONENT library)
foreach(header ${public_headers})
  cmake_path(GET header PARENT_PATH layer)
  install(FILES src/whynan/${header} DESTINATION include/whynan/${layer} COMPONENT library)
endforeach()
write_basic_package_version_file(whynanConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/whynanConfig.cmake ${PROJECT_BINARY_DIR}/whynanConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT library)
