whynan_layer(replay
  SOURCES compiled_call.cc compiled_program.cc in_place_call.cc replay_cache.cc value_call.cc
  USES whynan_record
  TESTS compiled_program_test.cc)
