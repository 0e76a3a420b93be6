#pragma once

// What an adapter calls at the level `sentinel`. There it keeps most ops on a tape of its own, checks only
// the sinks, and replays the tape through WhynanApi when one is bad. The rules of c_api.h hold.

#include "whynan/record/c_api.h"

extern "C" {

// What counts as bad.
enum WhynanLook : uint8_t {
  kWhynanAnyNonFinite,
  kWhynanNanAlone,
  kWhynanNewInState,  // a class of value that the storage has no origin for
  // The same as the first and the third. The largest magnitude is noted too.
  kWhynanInGradients,
  kWhynanInWeights,
};

// How an op is taped.
enum WhynanTreatment : uint8_t {
  kWhynanPlain,
  kWhynanAllocates,
  kWhynanIntroduces,  // never taped, since nothing could run it again
  kWhynanEscapes,     // its input is a sink
  kWhynanJudgesNan,   // a NaN in its input decides something, or is tested for or erased
  kWhynanCasts,       // the same, if the result is an integer
};

struct WhynanSentinelApi {
  void (*start)(bool on);
  WhynanTreatment (*treatment)(const void* op);
  // For tensors on the host.
  bool (*are_sound)(WhynanLook look, const WhynanOperand* tensors, size_t count);
  // Whether ops may go to the tape now, after so many in a row that did not.
  bool (*may_skip_checks)(int64_t watched_ops);
  // Whether an ordinary optimizer can do no harm with the gradients and weights that were last looked at.
  bool (*may_hide_update)();
  void (*skipped_checks)();  // a tape ended with sound sinks
  void (*alarmed)();         // one is about to be replayed
  // After a replay, for a sink that was bad. False if some of its bad values still have no origin.
  bool (*account_for)(const WhynanOperand* tensor, bool was_replayed);
  // The records, or nulls, of a taped pass's leaves and gradients. An update by hand is known by them.
  void (*note_backward)(void* const* weights, size_t weight_count, void* const* gradients,
                        size_t gradient_count);
  void (*recall)(const WhynanCall* call);  // see Recorder::recall
};
}
