whynan_layer(shadow
  SOURCES advice.cc budget.cc graph.cc investigation.cc lines.cc ranking.cc recorded_shadow.cc replay.cc shadow.cc
    shadow_api.cc target.cc
  USES whynan_record
  TESTS shadow_test.cc)
install(FILES shadow_api.h DESTINATION whynan/_native/include/whynan/shadow COMPONENT python)
