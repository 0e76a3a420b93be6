whynan_layer(graph
  SOURCES debug_nodes.cc graph.cc instrument.cc instrument_as_runtime.cc remove_debug_nodes.cc selection.cc
    strip_checks.cc
  TESTS selection_test.cc
  USES whynan_base whynan_tensor PkgConfig::WHYNAN_RE2)
