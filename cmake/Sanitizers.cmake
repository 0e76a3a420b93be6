# WHYNAN_SANITIZE=address is ASan and UBSan, fuzzer adds libFuzzer's counters, and thread is TSan. All need Clang.
set(WHYNAN_SANITIZE "" CACHE STRING "address, fuzzer, thread or nothing")
if(NOT WHYNAN_SANITIZE)
  return()
endif()

if(WHYNAN_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
else()
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # These see an index past the end of an array or a view that lies inside a larger block.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()
if(WHYNAN_SANITIZE STREQUAL "fuzzer")
  # The tests are over sooner than the optimiser would be, but a fuzzer is not.
  list(APPEND sanitizers -fsanitize=fuzzer-no-link -O1)
endif()
add_compile_options(${sanitizers} -gline-tables-only)
add_link_options(${sanitizers} -fuse-ld=lld)

# The kernels are written once, so one instruction set shows their faults.
add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_compile_options(-march=haswell -maes -ffp-contract=off)
endif()
