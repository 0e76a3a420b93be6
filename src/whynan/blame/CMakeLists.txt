whynan_layer(blame
  SOURCES alerts.cc case.cc causes.cc conduct.cc coverage.cc derivative_causes.cc exchanges.cc growth.cc
    library_calls.cc phrases.cc policy.cc replicas.cc report.cc rounding.cc source_text.cc story.cc symptoms.cc
    user_terms.cc verdict.cc
  TESTS exchanges_test.cc growth_test.cc source_text_test.cc verdict_test.cc
  USES whynan_lineage)
