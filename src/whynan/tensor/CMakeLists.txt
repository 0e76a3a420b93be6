whynan_layer(tensor SOURCES dtype.cc layout.cc)
