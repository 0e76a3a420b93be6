# Apart, since the command reads settings too and records nothing.
whynan_layer(settings
  SOURCES filters.cc project_file.cc settings.cc
  USES whynan_trace PkgConfig::WHYNAN_RE2)
target_include_directories(whynan_settings SYSTEM PRIVATE ${TOML_INCLUDE_DIR})
target_compile_options(whynan_settings PRIVATE ${WHYNAN_QUICK_TO_COMPILE})  # toml++ takes long to optimise

whynan_layer(capture
  SOURCES c_api.cc content_hash.cc journal_keeper.cc recorder.cc site_table.cc termination.cc sentinel.cc backlog.cc
    late_op.cc recorder_ranks.cc recorder_remote.cc remote_ops.cc replays.cc value_table.cc values.cc
    likenesses.cc region.cc exhibits.cc lookout.cc recorder_filters.cc scope.cc ticker.cc cutting.cc
    exhibit.cc exhibit_shelf.cc forward_memory.cc repro_script.cc specimen.cc
  TESTS cutting_test.cc remote_ops_test.cc filters_test.cc journal_keeper_test.cc
  USES whynan_lineage whynan_analysis whynan_settings)
install(FILES c_api.h sentinel_api.h DESTINATION whynan/_native/include/whynan/capture COMPONENT python)
