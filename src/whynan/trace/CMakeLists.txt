whynan_layer(trace
  SOURCES codec.cc command_line.cc journal.cc reader.cc run_folder.cc writer.cc
    descendants.cc
    presence.cc
    roster.cc
    allowance.cc
    retention.cc
    thinner.cc
    old_runs.cc
  TESTS files_test.cc trace_test.cc
    thinner_test.cc
  USES whynan_base whynan_health whynan_libraries)

# For other tools. whynan itself goes by schema.h.
install(FILES trace.proto DESTINATION whynan/_native/include/whynan/trace COMPONENT python)
install(FILES trace.proto DESTINATION include/whynan/trace COMPONENT library)
