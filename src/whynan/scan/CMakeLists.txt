whynan_layer(scan
  SOURCES compare.cc distance.cc judge.cc ledger.cc scan.cc values.cc
  USES whynan_blame whynan_weights)
