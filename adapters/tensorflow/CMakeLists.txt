# It finds TensorFlow's C interface at run time, so it is built with the rest. An object library, since nothing
# here calls the plug-in's entry point.
add_library(whynan_tensorflow OBJECT c_api.cc chains.cc devices.cc exposure.cc gate.cc kernel.cc liveness.cc
  plugin.cc probes.cc recompute.cc restore.cc segments.cc site.cc)
target_include_directories(whynan_tensorflow INTERFACE ${PROJECT_SOURCE_DIR}/adapters)
target_include_directories(whynan_tensorflow SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
target_link_libraries(whynan_tensorflow PUBLIC whynan_record whynan_conversions whynan_models ${CMAKE_DL_LIBS})
