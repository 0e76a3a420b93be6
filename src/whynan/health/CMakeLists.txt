whynan_layer(health
  SOURCES health.cc scan.cc cpu/kernels.cc cpu/summarizer.cc cpu/thread_pool.cc
  USES whynan_tensor PkgConfig::WHYNAN_HWY Threads::Threads)
