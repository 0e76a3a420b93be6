cmake_minimum_required(VERSION 3.22)
project(whynan VERSION 0.1.0 LANGUAGES CXX)

option(WHYNAN_PYTHON "Build the Python module" ON)
option(WHYNAN_CUDA "Build the CUDA module, if nvcc is there" ON)
option(WHYNAN_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Most of a build goes to reading the same headers again. So private names must differ within a target.
option(CMAKE_UNITY_BUILD "Compile a target's files in batches" ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# GCC 12 sees overlaps in std::string that are not there.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>)
# For code that takes longer to optimise than to run.
set(WHYNAN_QUICK_TO_COMPILE $<$<CONFIG:Release>:-Og>)

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Sanitizers.cmake)
include(cmake/Layers.cmake)

# In the order of their includes: a folder uses only those before it.
set(WHYNAN_LAYERS base libraries tensor health graph trace ops lineage training formats debug_ops blame analysis record
  shadow replay report inspect scan post_mortem tables cli)
foreach(layer ${WHYNAN_LAYERS})
  add_subdirectory(src/whynan/${layer})
endforeach()
include(cmake/Package.cmake)

if(WHYNAN_TESTS)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
  add_subdirectory(fuzz)
  add_subdirectory(tests/threads)
  if(WHYNAN_HAS_CUDA)
    add_subdirectory(tools/gpu_sim)
  endif()
endif()

if(WHYNAN_PYTHON)
  add_subdirectory(python)
endif()
