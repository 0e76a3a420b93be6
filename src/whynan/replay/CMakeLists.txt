whynan_layer(replay
  SOURCES region.cc replay_cache.cc replays.cc
  USES whynan_record)
