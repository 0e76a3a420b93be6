whynan_layer(base
  SOURCES file.cc framing.cc pieces.cc record_file.cc
  TESTS framing_test.cc
  USES fmt::fmt PkgConfig::WHYNAN_ISAL)
