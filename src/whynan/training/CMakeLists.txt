whynan_layer(training
  SOURCES bad_rounds.cc rounds.cc training_tracker.cc
  TESTS training_tracker_test.cc
  USES whynan_lineage)
