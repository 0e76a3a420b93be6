whynan_layer(health
  SOURCES health.cc scan.cc cpu/kernels.cc cpu/summarizer.cc cpu/thread_pool.cc
  TESTS health_test.cc scan_test.cc cpu/kernels_test.cc cpu/summarizer_test.cc cpu/thread_pool_test.cc
  USES whynan_tensor PkgConfig::WHYNAN_HWY Threads::Threads)
