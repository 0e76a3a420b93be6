#pragma once

#include <unordered_map>

#include "device_flags.h"
#include "sentinel.h"
#include "tensors.h"

// The tape that the sentinel's hooks and calls share: how it starts, is checked, and ends or is replayed.
namespace whynan::torch_adapter::sentinel {

// A graph may outlive its tape, as a generator's does while its discriminator is updated.
inline constexpr size_t kTapesRemembered = 4;

using TapePtr = std::unique_ptr<Tape>;

// Nothing is freed under the lock: the last use of a tensor may need the GIL.
struct Shared {
  std::mutex mutex;
  TapePtr tape;  // null while every op is watched
  TapePtr spare;
  std::vector<at::Tensor> flagged_roots;
  std::unique_ptr<CapturedGraph> graph;  // while one is captured
  std::atomic<bool> is_capturing = false;
  std::array<std::vector<WhynanCall>, kTapesRemembered> earlier_nodes;
  size_t tapes = 0;
  std::vector<const void*> checked_gradients;  // sorted; as of the last watched op
  // Those whose addresses other code has. The weak reference keeps a key from going to another storage.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> lent;
  std::atomic<bool> has_lent = false;
  std::atomic<bool> is_taping = false;
  std::atomic<bool> follows_backward = false;
  std::atomic<int64_t> watched_ops = 0;  // in a row
};

inline Shared* shared = nullptr;  // never destroyed: other threads may run ops while the process exits
inline bool tapes_only_devices = false;

inline const WhynanSentinelApi& rules() { return *api->sentinel(); }
inline DeviceFlags& flags() { return DeviceFlags::instance(); }

// From here on every op is watched.
TapePtr take_tape();
void put_away(TapePtr tape);
void start_tape();
// Tells the recorder which ops of earlier tapes made derivative nodes.
void recall_nodes();
std::vector<at::Tensor> take_flagged_roots();

// Replays the tape. With `has_hazard`, a bad value may show in no sink, so only the replay can tell what it
// did.
void find_origins(Tape* tape, Tensors sinks, bool has_hazard);
void raise_alarm(TapePtr tape, Tensors sinks, bool has_hazard = false);
// Reads the flags and checks the tensors. False if that has raised an alarm.
bool look(WhynanLook kind, Tensors tensors);
// The same for all that the tape leaves behind.
bool end_tape(TapePtr tape, Tensors gradients);
void note_finite(Tensors tensors);

// A failure of the tape only ends the tape, and never reaches the program.
template <class Work>
void or_disable(const Work& work) {
  try {
    work();
  } catch (const std::exception&) {
    const TapePtr torn = take_tape();
    flags().clear();
    if (std::unique_ptr<CapturedGraph> graph; shared->is_capturing.exchange(false)) {
      const std::lock_guard lock(shared->mutex);
      graph = std::move(shared->graph);
    }
    if (tapes_only_devices)
      api->unwatched("ops on a GPU whose checks could not be read; run with --level full", true);
    disable("this program, whose ops could not be taped");
  }
}

}  // namespace whynan::torch_adapter::sentinel
