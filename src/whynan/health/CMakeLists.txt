whynan_layer(health
  SOURCES distribution.cc health.cc scan.cc cpu/kernels.cc cpu/summarizer.cc cpu/thread_pool.cc
  TESTS distribution_test.cc health_test.cc scan_test.cc cpu/kernels_test.cc cpu/summarizer_test.cc cpu/thread_pool_test.cc
  USES whynan_tensor PkgConfig::WHYNAN_HWY Threads::Threads)
