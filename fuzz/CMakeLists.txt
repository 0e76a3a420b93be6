add_library(fuzz_targets STATIC commands.cc input.cc targets.cc
  targets/events.cc targets/graphs.cc targets/grpc.cc targets/job_output.cc targets/runs.cc
  targets/text.cc targets/weights.cc)
target_include_directories(fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(fuzz_targets SYSTEM PUBLIC ${PROTOZERO_INCLUDE_DIR})
target_compile_options(fuzz_targets PUBLIC ${WHYNAN_QUICK_TO_COMPILE})
target_link_libraries(fuzz_targets PUBLIC whynan_comparison whynan_debug_server whynan_inspect whynan_post_mortem whynan_settings
  whynan_tables)
set_target_properties(fuzz_targets PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

if(WHYNAN_SANITIZE MATCHES "address|fuzzer")
  target_sources(fuzz_targets PRIVATE guarded_maps.cc)
  target_link_options(fuzz_targets INTERFACE -Wl,--wrap=mmap,--wrap=munmap)
endif()

add_executable(replay_cases replay.cc)
target_link_libraries(replay_cases PRIVATE fuzz_targets)
target_compile_definitions(replay_cases PRIVATE $<$<BOOL:${WHYNAN_SANITIZE}>:WHYNAN_IS_SANITIZED>)
add_dependencies(whynan_tests replay_cases)
add_test(NAME fuzz_cases COMMAND replay_cases ${CMAKE_CURRENT_SOURCE_DIR}/cases)

# In every build, so that the lint knows its flags.
add_library(fuzz_engine OBJECT EXCLUDE_FROM_ALL fuzzer.cc mutator.cc)
target_link_libraries(fuzz_engine PUBLIC fuzz_targets)
if(WHYNAN_SANITIZE STREQUAL "fuzzer")
  # The mutator's own branches say nothing of an input.
  target_compile_options(fuzz_engine PRIVATE -fno-sanitize=all)
  add_executable(fuzzer EXCLUDE_FROM_ALL)
  target_link_libraries(fuzzer PRIVATE fuzz_engine)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
