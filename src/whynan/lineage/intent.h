#pragma once

#include "whynan/lineage/ledger.h"
#include "whynan/trace/sinks.h"

namespace whynan {

// Whether the program meant a value, as far as its birth and its way since then show.
inline Intent intent_of(const Origin& origin) {
  const LiveBirth& birth = *origin.birth;
  if (birth.silenced) return Intent::kSilenced;
  if (origin.is_deliberate_infinity()) return Intent::kMask;
  if (origin.is_marker())
    return birth.loaded && origin.value_class == kNan ? Intent::kLoadedNan : Intent::kMarker;
  const bool is_as_born = origin.value_class == kNegInf && birth.record.value < 0 && !origin.spread &&
                          !origin.through_derivative && origin.phase != Phase::kOptimizer;
  return is_as_born ? Intent::kComputedMask : Intent::kComputed;
}

}  // namespace whynan
