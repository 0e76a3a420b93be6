add_executable(many_ranks many_ranks.cc)
target_link_libraries(many_ranks PRIVATE whynan_trace)
