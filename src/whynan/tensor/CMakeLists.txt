whynan_layer(tensor
  SOURCES dtype.cc layout.cc
  TESTS dtype_test.cc layout_test.cc)
