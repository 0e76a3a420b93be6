whynan_layer(lineage
  SOURCES arrivals.cc attribution.cc birth.cc byte_set.cc dependence.cc elements.cc lineage.cc loaded_tensors.cc origin.cc taint.cc
    estimates.cc exchange.cc kept_values.cc kernel_run.cc needs.cc operand_values.cc sink_finder.cc source_hints.cc true_values.cc
    unwritten_memory.cc
  TESTS byte_set_test.cc lineage_test.cc source_hints_test.cc
  USES whynan_libraries whynan_ops)
