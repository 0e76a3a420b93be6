whynan_layer(debug_ops
  SOURCES op_spec.cc ops.cc sinks.cc
  TESTS device_ops_test.cc ops_test.cc
  USES whynan_formats)
