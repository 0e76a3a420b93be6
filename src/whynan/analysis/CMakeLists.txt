whynan_layer(analysis
  SOURCES forecast/forecast.cc forecast/small_gradients.cc history/heat_map.cc history/history.cc
    history/training_history.cc
  TESTS forecast/forecast_test.cc forecast/small_gradients_test.cc
  USES whynan_blame)

# One run against another, or against a narrower type.
whynan_layer(comparison
  SOURCES diff/align.cc diff/diff.cc diff/flow.cc diff/rounding.cc diff/story.cc diff/values.cc
    precision/precision.cc
  USES whynan_analysis)
