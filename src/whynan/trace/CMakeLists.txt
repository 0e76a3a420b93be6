whynan_layer(trace
  SOURCES codec.cc journal.cc reader.cc run_folder.cc writer.cc
  TESTS files_test.cc trace_test.cc
  USES whynan_base whynan_health)
