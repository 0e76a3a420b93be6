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
  // These tell apart the checks on a GPU that are read together.
  kWhynanInHazard,          // as kWhynanAnyNonFinite
  kWhynanInResult,          // as kWhynanAnyNonFinite
  kWhynanInOptimizerState,  // as kWhynanNewInState
};

// How an op is taped.
enum WhynanTreatment : uint8_t {
  kWhynanPlain,
  kWhynanAllocates,
  kWhynanIntroduces,      // never taped, since nothing could run it again
  kWhynanEscapes,         // its input is a sink
  kWhynanJudgesNan,       // a NaN in its input decides something, or is tested for or erased
  kWhynanCasts,           // the same, if the result is an integer
  kWhynanClamps,          // an overflow in an input may become a bound
  kWhynanDividesByFirst,  // an overflow in its first input may become a wrong zero
  kWhynanDividesByLast,
  kWhynanDividesByNorm,  // an overflow inside it shows only as a zero in its last result
};

struct WhynanSentinelApi {
  // With `only_devices`, as at the default level, ops on the host are all watched.
  void (*start)(bool on, bool only_devices);
  WhynanTreatment (*treatment)(const void* op);
  // Whether the op, run twice in place, would give other values than run once.
  bool (*updates_in_place)(const void* op);
  // For tensors on the host.
  bool (*are_sound)(WhynanLook look, const WhynanOperand* tensors, size_t count);
  // A handle for checks on GPUs, of which one wait serves many; null if GPUs cannot be checked. It is never
  // freed, and is for one thread at a time. A failure of any of these three makes the run `unchecked`.
  void* (*new_checks)();
  // On each device's current stream. The tensors may be freed once it returns.
  void (*start_checks)(void* checks, const WhynanOperand* tensors, const WhynanLook* looks, size_t count);
  // Waits. The result has the bit `1 << look` for each look that a tensor has failed.
  uint32_t (*finish_checks)(void* checks);
  // Whether the current stream of that GPU is being captured in a graph.
  bool (*is_capturing)(int device);
  // Whether ops may go to the tape now, after so many in a row that did not.
  bool (*may_skip_checks)(int64_t watched_ops);
  // Whether an ordinary optimizer can do no harm with the gradients and weights that were last looked at.
  bool (*may_hide_update)();
  void (*skipped_checks)(int64_t ops);  // a tape of so many ended with sound sinks
  void (*alarmed)();                    // one is about to be replayed
  void (*disabled)();                   // there will be no more
  // After a replay, for a sink that was bad. False if some of its bad values still have no origin.
  bool (*account_for)(const WhynanOperand* tensor, bool was_replayed);
  // The records, or nulls, of a taped pass's leaves and gradients. An update by hand is known by them.
  void (*note_backward)(void* const* weights, size_t weight_count, void* const* gradients,
                        size_t gradient_count);
  // For the record of a storage that a tape has written, and that is finite: as a whole, or in that part.
  void (*note_finite)(void* record, bool is_whole);
  void (*recall)(const WhynanCall* call);  // see Recorder::recall
};
}
