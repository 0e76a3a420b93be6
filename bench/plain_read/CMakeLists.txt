# Loaded by bench/health.py. Built for this processor alone, so that the baseline is as fast as it can be.
add_library(plain_read MODULE plain_read.cc)
target_compile_options(plain_read PRIVATE -O3 -march=native)
target_link_libraries(plain_read PRIVATE whynan_health)
