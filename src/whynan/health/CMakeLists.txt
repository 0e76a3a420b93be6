whynan_layer(health
  SOURCES difference.cc distribution.cc health.cc masks.cc scan.cc cpu/kernels.cc cpu/summarizer.cc cpu/thread_pool.cc
    device/cuda_loader.cc device/host_backend.cc device/plan.cc device/prober.cc device/scans.cc
  TESTS difference_test.cc distribution_test.cc health_test.cc masks_test.cc scan_test.cc cpu/kernels_test.cc cpu/summarizer_test.cc
    cpu/thread_pool_test.cc device/prober_test.cc
  USES whynan_tensor PkgConfig::WHYNAN_HWY Threads::Threads ${CMAKE_DL_LIBS})
# Highway includes this file again by its name.
set_source_files_properties(cpu/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The kernels choose their instruction set at run time. Under -march=native, Highway would drop the older ones.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT WHYNAN_SANITIZE)
  set_source_files_properties(cpu/kernels.cc PROPERTIES COMPILE_OPTIONS -march=x86-64)
endif()

if(WHYNAN_HAS_CUDA)
  add_subdirectory(cuda)
endif()
