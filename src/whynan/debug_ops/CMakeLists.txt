whynan_layer(debug_ops
  SOURCES op_spec.cc ops.cc sinks.cc
  TESTS ops_test.cc
  USES whynan_formats)
