whynan_layer(post_mortem
  SOURCES drift.cc job_folder.cc log_story.cc optimizer_names.cc post_mortem.cc saved.cc
  USES whynan_conversions whynan_logs whynan_scan whynan_training)
# Its time goes to the scan.
target_compile_options(whynan_post_mortem PRIVATE ${WHYNAN_QUICK_TO_COMPILE})
