whynan_layer(analysis
  SOURCES causes.cc derivative_causes.cc growth.cc phrases.cc report.cc severity.cc source_text.cc story.cc verdict.cc
  TESTS growth_test.cc source_text_test.cc verdict_test.cc
  USES whynan_lineage)
