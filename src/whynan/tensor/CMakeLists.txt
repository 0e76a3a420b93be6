whynan_layer(tensor
  SOURCES dtype.cc layout.cc walk.cc
  TESTS dtype_test.cc layout_test.cc)
