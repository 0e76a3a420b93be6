whynan_layer(training
  SOURCES bad_rounds.cc divergence_watch.cc idle_watch.cc loss_history.cc rounds.cc sample.cc spike_watch.cc
    training_health.cc training_tracker.cc update_watch.cc
  TESTS training_health_test.cc training_tracker_test.cc
  USES whynan_lineage)
