# Apart, since the command reads settings too and records nothing.
whynan_layer(settings
  SOURCES filters.cc project_file.cc settings.cc
  USES whynan_libraries whynan_trace PkgConfig::WHYNAN_RE2)
target_include_directories(whynan_settings SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
target_compile_options(whynan_settings PRIVATE ${WHYNAN_QUICK_TO_COMPILE})  # toml++ takes long to optimise

whynan_layer(record
  SOURCES c_api.cc content_hash.cc journal_writer.cc kernel_runs.cc live_alerts.cc measurements.cc recorder.cc recorder_device.cc
    recorder_filters.cc recorder_ranks.cc scope.cc site_table.cc termination.cc ticker.cc value_table.cc values.cc
    device/backlog.cc device/device_ops.cc device/host_copies.cc device/pending_op.cc
    sentinel/device_checks.cc sentinel/sentinel.cc
    repro/batch_follower.cc repro/batch_labels.cc
    repro/cutting.cc repro/forward_memory.cc repro/repro_cache.cc repro/repro_case.cc repro/repro_script.cc
    repro/reproducers.cc repro/tensor_copy.cc live_findings.cc
  TESTS filters_test.cc journal_writer_test.cc device/device_ops_test.cc repro/cutting_test.cc
  USES whynan_analysis whynan_settings whynan_training)
install(FILES c_api.h DESTINATION whynan/_native/include/whynan/record COMPONENT python)
install(FILES sentinel/sentinel_api.h DESTINATION whynan/_native/include/whynan/record/sentinel COMPONENT python)
