#include "alarms.h"

#include <unordered_map>

#include "replay.h"
#include "sink_scan.h"

namespace whynan::torch_adapter::sentinel {
namespace {

constexpr Looks kOfTape = only(kWhynanInHazard) | only(kWhynanInResult);

// The tape's flags and the tensors, in one wait.
Looks failed_looks(WhynanLook look, Tensors tensors, Tensors results = {}) {
  const Looks failed = flags().read(kOfTape | only(look), look, tensors, results);
  return failed != 0 || are_sound_on_host(look, tensors) ? failed : only(look);
}

// Leaves out the parts that the tensors cover.
void erase_covered(std::vector<at::Tensor>& parts, Tensors tensors) {
  if (parts.empty()) return;
  std::unordered_map<const c10::StorageImpl*, int64_t> elements;
  for (const at::Tensor& tensor : tensors) {
    if (!is_plain(tensor)) continue;
    int64_t& most = elements[tensor.storage().unsafeGetStorageImpl()];
    most = std::max(most, tensor.numel());
  }
  std::erase_if(parts, [&](const at::Tensor& part) {
    const auto found = elements.find(part.storage().unsafeGetStorageImpl());
    return found != elements.end() && found->second >= part.numel();
  });
}

}  // namespace

TapePtr take_tape() {
  const std::lock_guard lock(shared->mutex);
  if (!shared->is_taping.exchange(false)) return nullptr;
  shared->watched_ops = 0;
  forget_unpinned_records();
  return std::move(shared->tape);
}

void put_away(TapePtr tape) {
  tape->clear();
  const std::lock_guard lock(shared->mutex);
  if (!shared->spare) shared->spare = std::move(tape);
}

void start_tape() {
  const std::lock_guard lock(shared->mutex);
  shared->follows_backward = false;
  if (shared->tape || !is_on || shared->is_capturing) return;
  shared->tape = shared->spare ? std::move(shared->spare) : std::make_unique<Tape>();
  shared->checked_gradients.clear();
  shared->is_taping = true;
}

void recall_nodes() {
  std::vector<WhynanCall> calls;
  {
    const std::lock_guard lock(shared->mutex);
    for (std::vector<WhynanCall>& nodes : shared->earlier_nodes) {
      calls.insert(calls.end(), nodes.begin(), nodes.end());
      nodes.clear();
    }
  }
  for (const WhynanCall& call : calls) rules().recall(&call);
}

std::vector<at::Tensor> take_flagged_roots() {
  const std::lock_guard lock(shared->mutex);
  return std::exchange(shared->flagged_roots, {});
}

void find_origins(Tape* tape, Tensors sinks, bool has_hazard) {
  rules().alarmed();
  recall_nodes();
  has_hazard = (flags().read(kOfTape) & only(kWhynanInHazard)) != 0 || has_hazard;
  std::vector<at::Tensor> suspects = take_flagged_roots();
  suspects.insert(suspects.end(), sinks.begin(), sinks.end());
  const std::vector<at::Tensor> alive = tape ? tape->live_results() : std::vector<at::Tensor>();
  bool seeks_hazard = has_hazard;
  const bool is_whole = tape && replay(*tape, seeks_hazard);
  if (has_hazard && (seeks_hazard || !is_whole))
    api->unwatched(
        "what a non-finite value did on a GPU, since its replay did not meet it; run with --level full",
        true);
  {
    const std::lock_guard lock(storage_mutex());
    for (const at::Tensor& result : alive) pin(result);
  }
  bool has_failed_to_recur = false;
  for (const at::Tensor& tensor : suspects) {
    if (are_sound(kWhynanAnyNonFinite, tensor)) continue;
    const bool was_replayed = is_whole && is_plain(tensor) && tape->covers(tensor);
    has_failed_to_recur |= !account_for(tensor, was_replayed) && was_replayed;
  }
  // Then the replay says nothing of what the program's other tensors hold.
  if (has_failed_to_recur) forget_unpinned_records();
}

void raise_alarm(TapePtr tape, Tensors sinks, bool has_hazard) {
  find_origins(tape.get(), sinks, has_hazard);
  if (tape) put_away(std::move(tape));
}

bool look(WhynanLook kind, Tensors tensors) {
  if (shared->is_capturing) return true;  // a wait would spoil the capture
  const Looks failed = failed_looks(kind, tensors);
  if (failed != 0) raise_alarm(take_tape(), tensors, (failed & only(kWhynanInHazard)) != 0);
  return failed == 0;
}

void note_finite(Tensors tensors) {
  for (const at::Tensor& tensor : tensors) {
    WhynanOperand operand;
    std::unique_lock lock(storage_mutex());
    if (!has_floats(tensor) || !tensor.is_cuda() || !describe(tensor, false, operand)) continue;
    lock.unlock();
    rules().note_finite(operand.storage, tensor.is_non_overlapping_and_dense() &&
                                             tensor.nbytes() == tensor.storage().nbytes());
  }
}

bool end_tape(TapePtr tape, Tensors gradients) {
  if (!tape) return true;
  std::vector<at::Tensor> written = tape->written_parts();
  // Gradients that add up over several passes are among them.
  erase_covered(written, gradients);
  std::vector<at::Tensor> results = tape->live_results();
  erase_covered(results, gradients);
  results.insert(results.end(), written.begin(), written.end());
  const Looks failed = failed_looks(kWhynanInGradients, gradients, results);
  if (failed != 0 || !are_sound_on_host(kWhynanNewInState, results)) {
    written.insert(written.end(), gradients.begin(), gradients.end());
    raise_alarm(std::move(tape), written, (failed & only(kWhynanInHazard)) != 0);
    return false;
  }
  take_flagged_roots();
  note_finite(written);
  note_finite(gradients);
  if (tape->has_lost_memory()) disable("a program that frees the memory under its tensors");
  if (!tape->is_empty()) {
    rules().skipped_checks(static_cast<int64_t>(tape->size()));
    const std::lock_guard lock(shared->mutex);
    std::vector<WhynanCall>& nodes = shared->earlier_nodes[shared->tapes++ % kTapesRemembered];
    nodes.clear();
    tape->list_nodes(nodes);
  }
  put_away(std::move(tape));
  return true;
}

}  // namespace whynan::torch_adapter::sentinel
