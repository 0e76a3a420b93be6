whynan_layer(base
  SOURCES draft.cc file.cc framing.cc output.cc pieces.cc record_file.cc
  TESTS framing_test.cc output_test.cc
  USES fmt::fmt PkgConfig::WHYNAN_ISAL)
