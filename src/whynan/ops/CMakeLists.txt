whynan_layer(ops
  SOURCES arithmetic.cc decisions.cc layers.cc linear_algebra.cc movement.cc op_rule.cc probe_planner.cc reductions.cc
    special.cc
  TESTS op_rule_test.cc probe_planner_test.cc
  USES whynan_trace)
