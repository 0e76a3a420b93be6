add_library(whynan_cuda MODULE kernels.cu module.cc)
target_include_directories(whynan_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(whynan_cuda PRIVATE CUDA::cudart_static)
# The shared code calls constexpr functions of the host.
target_compile_options(whynan_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
# Our runtime must not take the place of the program's, nor the program's of ours.
target_link_options(whynan_cuda PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(whynan_cuda PROPERTIES UNITY_BUILD OFF CUDA_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS whynan_cuda LIBRARY DESTINATION whynan COMPONENT python)
install(TARGETS whynan_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
