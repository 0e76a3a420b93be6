# Sets WHYNAN_HAS_CUDA if the CUDA module can be built. Nothing links to it: it is loaded on first use.
include(CheckLanguage)
include(GNUInstallDirs)

if(WHYNAN_CUDA)
  check_language(CUDA)
endif()
if(WHYNAN_CUDA AND CMAKE_CUDA_COMPILER)
  # Each as machine code and as PTX, which the driver compiles for a later GPU.
  set(CMAKE_CUDA_ARCHITECTURES "80;90" CACHE STRING "The GPUs to compile for")
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_EXTENSIONS OFF)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # which CMake knows from 3.25.2
  find_package(CUDAToolkit 12 QUIET)
  set(WHYNAN_HAS_CUDA ${CUDAToolkit_FOUND})
endif()
if(WHYNAN_CUDA AND NOT WHYNAN_HAS_CUDA)
  message(STATUS "No nvcc of CUDA 12 or later: whynan will report CUDA tensors as unwatched")
endif()
