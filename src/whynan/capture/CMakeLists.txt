whynan_layer(capture
  SOURCES c_api.cc content_hash.cc journal_keeper.cc recorder.cc site_table.cc termination.cc
    backlog.cc late_op.cc recorder_ranks.cc recorder_remote.cc remote_ops.cc replays.cc value_table.cc values.cc
    likenesses.cc region.cc
    exhibits.cc
    lookout.cc
    cutting.cc exhibit.cc exhibit_shelf.cc forward_memory.cc repro_script.cc specimen.cc
  TESTS remote_ops_test.cc
    cutting_test.cc
  USES whynan_lineage whynan_analysis)
install(FILES c_api.h DESTINATION whynan/_native/include/whynan/capture COMPONENT python)
