whynan_layer(analysis
  SOURCES case.cc causes.cc coverage.cc derivative_causes.cc exchanges.cc growth.cc library_calls.cc phrases.cc
    conduct.cc policy.cc report.cc source_text.cc story.cc verdict.cc heat_map.cc history.cc
    alerts.cc forecast.cc small_gradients.cc
  TESTS exchanges_test.cc growth_test.cc source_text_test.cc verdict_test.cc
    forecast_test.cc small_gradients_test.cc
  USES whynan_lineage)

# One run against another, or against a narrower type.
whynan_layer(comparison
  SOURCES diff.cc diff_align.cc diff_flow.cc diff_rounding.cc diff_story.cc diff_values.cc precision.cc
  USES whynan_analysis)
