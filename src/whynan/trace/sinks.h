#pragma once

#include "whynan/trace/records.h"

namespace whynan {

// Whether such a value belongs in such a place, as a mask does in a buffer. The policy excuses these sinks,
// and lineage asks too, so that they cost a healthy program next to nothing.
inline bool is_expected(Intent intent, SinkKind place) {
  using enum SinkKind;
  const bool is_kept = place == kWeight || place == kOptimizerState || place == kBuffer || place == kGradient;
  switch (intent) {
    case Intent::kSilenced:
    case Intent::kMask:
      return true;
    case Intent::kMarker:
      return is_kept || place == kEscape || place == kCompared;
    case Intent::kLoadedNan:
      return place == kEscape || place == kCompared;
    case Intent::kComputedMask:
      return is_kept;
    default:
      return false;
  }
}

inline bool is_expected(const Sink& sink) { return is_expected(sink.intent, sink.kind); }

// Whether a sink can be a finding of its own process. The others only tell where a value went.
inline bool may_be_harm(const Sink& sink) {
  using enum SinkKind;
  return !is_expected(sink) && sink.kind != kHandoff && sink.kind != kSent && sink.kind != kFiltered;
}

}  // namespace whynan
