whynan_layer(debug_ops
  SOURCES op_spec.cc ops.cc sinks.cc
  USES whynan_formats)
