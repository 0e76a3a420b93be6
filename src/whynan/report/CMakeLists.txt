whynan_layer(report
  SOURCES json.cc json_tables.cc terminal.cc terminal_tables.cc
  TESTS report_test.cc
  USES whynan_analysis nlohmann_json::nlohmann_json)
