#pragma once

#include "captured_graph.h"
#include "tape.h"

// The level `sentinel`, and the default level on a GPU. Ops go to a tape, unchecked, until a sink is bad.
// Then the tape is replayed, and every op is watched until all is calm. What follows a backward pass is
// watched too, except an ordinary optimizer.
//
// On a GPU no harm can pass unseen: each operand in which it could hide leaves a flag, and so does each
// result that outlives the tape. The flags are read along with the sinks.
//
// No function here may be called with the GIL.
namespace whynan::torch_adapter::sentinel {

using Tensors = c10::ArrayRef<at::Tensor>;

inline std::atomic<bool> is_on = false;

// With `only_devices`, ops on the host are all watched.
void start(bool on, bool only_devices);
// From now on every op is watched, as at the level `ops`.
void disable(const char* why);
// Replays the tape, whatever the sinks hold.
void wake();

// As while torch.compile traces, on fake tensors.
bool is_thread_paused();

// Each is false if a tensor is bad. Its values then have their origins.
bool check(Tensors sinks);
bool before_backward(Tensors roots);
// In its place, if the roots can wait to be checked with the gradients. False if they cannot.
bool flag_roots(Tensors roots);
// From now on, each taped op that writes this storage on a GPU gets a flag.
void flag_writes(c10::StorageImpl* storage);
bool after_backward(Tensors gradients, bool keeps_graph);
bool after_update(Tensors weights, Tensors state);
// On a GPU, `flag_update` replaces `after_update` and does not wait. If `were_updates_sound` is false later,
// `after_update` has to be called after all.
bool flag_update(Tensors weights, Tensors state);
bool were_updates_sound();

// True if the update runs unwatched, in which case `after_update` must follow.
bool before_update(Tensors weights, bool is_ordinary);
// Between steps: goes back to the tape, if that is safe.
void skip_checks_if_due();
// Checks what the tape's ops have written, and ends it. False if there was none, or if that raised an alarm.
bool settle();
// For when the tape could not be replayed later, or a sink cannot be read: checks all that the tape has made,
// and starts another. False if that raised an alarm.
bool cut_tape();
void before_collective(const Arguments& arguments);

// Between these two, ops on a GPU go to the graph. It is null if one of them could not.
void begin_capture();
std::unique_ptr<CapturedGraph> end_capture();
// The graph has been launched, with that state of the GPU's generator. False if it had to be replayed.
bool after_graph(CapturedGraph& graph, const at::Tensor& random_state);

// One op: taped while checks are skipped, and else a WatchedCall.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Arguments& arguments, ThreadState& thread);

  void finish(Results results);
  void fail();
  // Once it has finished.
  [[nodiscard]] CallFacts facts() const { return watched_ ? watched_->facts() : taped_facts_; }

 private:
  bool start_capturing();
  bool start_taping();
  bool start_taping_on_device();
  bool save_for_replay(bool is_taped);
  void finish_taping(Results results);
  void finish_watching(Results results);

  const c10::OperatorHandle& op_;
  const Arguments& arguments_;
  std::optional<WatchedCall> watched_;
  std::optional<OpScope> taped_;
  CallFacts taped_facts_;
  Tape::Preparation preparation_;
  bool is_captured_ = false;
  bool is_only_shadowed_;
};

}  // namespace whynan::torch_adapter::sentinel
