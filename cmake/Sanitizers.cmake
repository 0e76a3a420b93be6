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

# Unoptimised and sanitized, these would take minutes. They repeat on more data what others do.
set(too_slow
  *32Bits* *32Elements *AnyNumberOfThreads *OfALargeTensor* *OneEdgeAmong* *LongRuns/float8* *LongRuns/*int*
  *LongRuns/complex* Histogram.EveryValue* Moments/?.* Thinning.ATraceCanBeRead* Thinning.StepsOfAnySize*
  Import.DamagedDumps* Ranks.AValueThatIsPassedOnMany* Html.TenThousandSteps*)
list(JOIN too_slow ":" too_slow)
set(WHYNAN_TEST_OPTIONS --gtest_filter=-${too_slow})
