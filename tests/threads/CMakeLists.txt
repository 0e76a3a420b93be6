# All that TSan runs, as one program. Other builds have the target only so that the lint knows its flags.
add_executable(threads_test EXCLUDE_FROM_ALL threads_test.cc)
target_link_libraries(threads_test PRIVATE whynan_record whynan_comparison whynan_debug_server whynan_scan
  GTest::gtest_main)
if(WHYNAN_SANITIZE STREQUAL "thread")
  set(layer_tests debug_ops/server/many_clients_test.cc health/cpu/thread_pool_test.cc)
  list(TRANSFORM layer_tests PREPEND ${PROJECT_SOURCE_DIR}/src/whynan/)
  target_sources(threads_test PRIVATE ${layer_tests})
  add_test(NAME threads COMMAND threads_test)
endif()
