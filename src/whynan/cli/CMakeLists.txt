add_executable(whynan_cli child.cc diff.cc explain.cc export.cc inspect.cc instrument.cc main.cc output.cc
  progress_bar.cc python_schema.cc report.cc run.cc run_options.cc runs.cc scan.cc serve.cc signal_witness.cc strip.cc)
set_target_properties(whynan_cli PROPERTIES OUTPUT_NAME whynan)
target_compile_definitions(whynan_cli PRIVATE WHYNAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(whynan_cli PRIVATE whynan_comparison whynan_report whynan_conversions whynan_debug_ops whynan_inspect
  whynan_models whynan_post_mortem whynan_settings CLI11::CLI11 PkgConfig::WHYNAN_RE2)
# These files only read options and call the layers, and CLI11 takes long to optimise.
target_compile_options(whynan_cli PRIVATE -Og)
install(TARGETS whynan_cli RUNTIME DESTINATION whynan/_native COMPONENT python)
