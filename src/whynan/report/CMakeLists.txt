whynan_layer(report
  SOURCES html.cc json.cc json_post_mortem.cc json_tables.cc terminal.cc terminal_post_mortem.cc terminal_tables.cc
  TESTS html_test.cc report_test.cc
  USES whynan_analysis nlohmann_json::nlohmann_json)

# The HTML page's own files become one source file.
file(GLOB page_files CONFIGURE_DEPENDS page/*)
add_custom_command(OUTPUT page.cc DEPENDS ${page_files}
  COMMAND ${CMAKE_COMMAND} -DOUT=page.cc -P ${CMAKE_CURRENT_SOURCE_DIR}/page/embed.cmake)
target_sources(whynan_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page.cc)
