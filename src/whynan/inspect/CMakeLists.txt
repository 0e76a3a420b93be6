whynan_layer(inspect
  SOURCES array_text.cc interpreter.cc node_commands.cc node_graph.cc page.cc recording.cc selection.cc slice.cc
    source_commands.cc summary.cc tensor_commands.cc trace_recording.cc v1_order.cc
    v1_recording.cc v1_summary.cc v2_recording.cc
  USES whynan_conversions whynan_report PkgConfig::WHYNAN_RE2 CLI11::CLI11)
