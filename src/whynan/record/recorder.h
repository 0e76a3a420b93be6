#pragma once

#include <atomic>
#include <mutex>

#include "whynan/blame/report.h"
#include "whynan/health/scan.h"
#include "whynan/lineage/lineage.h"
#include "whynan/record/c_api.h"
#include "whynan/record/device/device_ops.h"
#include "whynan/record/device/host_copies.h"
#include "whynan/record/journal_writer.h"
#include "whynan/record/kernel_runs.h"
#include "whynan/record/measurements.h"
#include "whynan/record/repro/reproducers.h"
#include "whynan/record/scope.h"
#include "whynan/training/training_tracker.h"

namespace whynan {

// WHYNAN_DEFER, or 0. It sends CPU tensors the way of a GPU's, with results late by so many launches.
int host_deferral();

// Where an op stands in a program whose runtime says so itself.
struct Place {
  const Op* op = nullptr;
  uint32_t stack = 0;
  const Op* derivative_of = nullptr;  // the forward op, if this is part of a built-in derivative
  bool backward = false;              // part of any derivative
  bool differentiable = false;        // part of a forward pass that is being differentiated
  Shape iteration;
  std::optional<bool> reads_gradient;  // where the graph says so; otherwise the inputs do
};

// One op as the recorder takes it.
struct CapturedOp {
  const WhynanCall& raw;
  std::span<Operand> inputs;
  std::span<Operand> outputs;
  const Place* place = nullptr;  // with one, each output has been checked already
  const Exchange* exchange = nullptr;
};

// The harm by values that a replay has computed, while it is not known whether the program computed them too.
struct HeldSinks {
  uint64_t older_births = 0;
  std::vector<std::pair<Birth, Sink>> sinks;

  [[nodiscard]] bool is_for(const Birth& birth) const {
    return birth.id > older_births && (birth.kind == BirthKind::kOverflow || birth.kind == BirthKind::kPole ||
                                       birth.kind == BirthKind::kDomain);
  }
};

// The one recorder of a process. It passes each op that an adapter reports through the same stages, and
// decides nothing itself: Measurements scans the outputs, SiteTable names the place, TrainingTracker gives
// the step, Lineage follows what is not finite, and JournalWriter stores the facts. An op on a device waits
// in DeviceOps for its measurements, and then takes the same way.
//
// Thread-safe; outside a recording it does nothing.
class Recorder final : private Ledger {
 public:
  static Recorder& instance();

  // A place in the recording from which a verdict may be asked.
  struct Mark {
    uint64_t sequence = 0;
    int64_t ops = 0;
  };

  void start(RecordingOptions options, Filters filters = {});
  void finish();
  [[nodiscard]] bool is_recording() const { return recording_; }
  Mark mark();
  uint64_t sequence();
  // With `live`, what the program or a loss scaler may yet skip is not a fault.
  Report report(const Mark& since, bool live);

  const Op& define_op(const std::string& name, bool elementwise, const std::string& like = "");
  uint32_t define_stack(Stack stack);
  void use_pool(int (*threads)(), ParallelFor parallel_for);

  // If so, as nearly always, `before` has nothing to save.
  bool has_clean_inputs(const WhynanCall& call);
  SavedInputs before(const CapturedOp& op);
  // Whether an operand's storage now holds the origin of a non-finite value.
  bool after(const CapturedOp& op, SavedInputs* saved);
  void failed(const CapturedOp& op);
  // The program has taken the address of this host tensor's memory, and no hook will see what uses it.
  void lend(uint32_t stack, const std::string& op, Operand& tensor);
  // Learns only which derivative nodes an op has made, as for one that ran unchecked. Says where it stands.
  Moment recall(const CapturedOp& op);
  // Of a site that the recording has.
  Stack stack_of(uint32_t site);
  // Calls `work(JournalWriter&, const Moment& now)` under the lock, if a recording is going on.
  template <class Work>
  void with_journal(Work work) {
    while_recording([&] { work(journal_writer(), now(0, Phase::kForward)); });
  }

  // The same for an op that touches a device. The tensors must last until `launch`.
  void use_streams(StreamOf stream_of);
  [[nodiscard]] StreamOf stream_of() const { return stream_of_; }
  void use_backend(std::unique_ptr<device::Backend> backend);  // in place of CUDA; before the first such op
  std::shared_ptr<PendingDeviceOp> before_on_device(const CapturedOp& op);
  void after_on_device(const CapturedOp& op, std::shared_ptr<PendingDeviceOp> started);
  void failed_on_device(const CapturedOp& op);
  void launch();
  // Waits for every result that devices still owe.
  void catch_up();
  // While it is on, `bring_to_host` copies. A caller that gets true goes on as for an op on the host.
  void copy_operands(bool on) { copy_source_.turn(on); }
  [[nodiscard]] bool copies_operands() const { return copy_source_.is_on; }
  bool bring_to_host(HostCopies& copies, std::span<Operand> inputs, std::span<Operand> outputs,
                     bool must = false);
  // Waits, fills in the health of those on a device, and brings their storages up to date. False if it
  // cannot.
  bool check_on_device(std::span<Operand> tensors, bool only_with_origins = false);
  // Calls `work` on what lineage knows of the tensor, once that is up to date.
  void with_storage(const Operand& tensor, const std::function<void(Storage&)>& work);
  // Ops that were not reported have written there, and it has been found finite since.
  void note_finite(TrackedStorage& storage, bool is_whole);

  // The process has become a rank of a distributed job. `attempt` tells one start of the job from another.
  void join_job(int64_t rank, int64_t ranks, const std::string& attempt);
  Exchange begin_exchange(std::string_view op, const WhynanPeers& peers);

  // These let a hook skip gathering its tensors. Once there are ops on a device, the answers are late.
  [[nodiscard]] bool defers() const { return defers_; }
  [[nodiscard]] bool may_hold_non_finite() const {
    return births_ > 0 || defers_ || exchanges_ > 0 || has_skipped_ || lineage_.has_lent_memory();
  }
  [[nodiscard]] bool suspects_state() const { return lineage_.suspects_state() || doubts_state_; }
  [[nodiscard]] bool weights_are_ruined() const { return lineage_.weights_are_ruined(); }
  [[nodiscard]] DType advised_type() const { return options_.as; }
  [[nodiscard]] Level level() const { return options_.level; }
  [[nodiscard]] uint64_t birth_count() const { return births_; }
  [[nodiscard]] int64_t sink_count() const { return sinks_; }
  [[nodiscard]] int64_t wants_steps_until() const { return wants_steps_until_; }
  // If a filter has left ops unchecked, `suspects_state` holds until the buffers have been judged.
  void suspect_skipped_ops();

  // Returns those on a device, for `judge_again`; null if they must be gathered anew each time.
  std::shared_ptr<HeldTensors> judge(SinkKind kind, uint32_t stack, const std::string& op,
                                     std::span<Operand> tensors, std::span<const std::string> names);
  void judge_again(std::shared_ptr<HeldTensors> tensors, uint32_t stack, const std::string& op);
  void outside_error(uint32_t stack, const std::string& op, BirthKind kind);
  void crashed();
  // Calls `work(TrainingTracker&)` under the lock, if a recording is going on.
  template <class Work>
  void with_training(Work work) {
    while_recording([&] {
      const int64_t step = training_.step();
      work(training_);
      if (training_.step() != step && training_.has_optimizer()) after_optimizer_step();
      publish_steps();
    });
  }
  // Until it is called with null, the calling thread's sinks go to `held`, and the trace gets those released.
  static void hold_sinks(HeldSinks* held);
  void release(const Birth& birth, Sink sink);
  // Ops whose results were checked together, and have no events.
  void count_ops(int64_t count);
  int64_t step();
  // `tensors` are the scale, and then the flags of which any that is set skips the step.
  void scaler_stepped(int64_t step, std::span<Operand> tensors);
  void unwatched(const std::string& what, bool whole);

 private:
  Recorder();

  [[nodiscard]] SiteHints hints(uint32_t site) const override { return sites_.hints(site); }
  void add_birth(Birth& birth) override;
  void add_sink(const Birth& birth, Sink sink) override;
  void note_finite_loss(const Moment& now) override;
  [[nodiscard]] const KernelRun* run_of(const Moment& now) const override { return kernel_runs_.at(now); }

  // Runs `work` under the lock, if a recording is going on.
  template <class Work>
  void while_recording(Work work) {
    const std::lock_guard lock(mutex_);
    if (recording_) work();
  }
  JournalWriter& journal_writer() {
    if (!journal_writer_) [[unlikely]]
      make_journal_writer();
    return *journal_writer_;
  }
  [[gnu::noinline]] void make_journal_writer();
  void enrol(std::span<Operand> operands);
  [[nodiscard]] Phase phase_of(const CapturedOp& op) const;
  OpCall prepare(const CapturedOp& op);
  OpCall next_call(const CapturedOp& op);
  Moment sink_moment(uint32_t stack, const std::string& op);
  void add_event(const EventView& event);
  void save_before_termination();
  void start_device_ops();
  // If not, the op is counted as unwatched.
  bool can_probe(std::span<const Operand> inputs, std::span<const Operand> outputs);
  // Before the host reads what a device wrote there.
  void sync_to_host(std::span<const Operand> operands) {
    for (const Operand& operand : operands) {
      if (operand.storage != nullptr && tracked(operand).late) [[unlikely]]
        sync_to_host(tracked(operand));
    }
  }
  [[gnu::noinline]] void sync_to_host(TrackedStorage& storage);
  void advance();
  void take_arrived_results();
  void publish_steps();
  void note_failure();
  void wait_for_devices();
  // Whether the filters pass it.
  bool is_watched(const CapturedOp& op, const Moment& moment);
  bool can_skip(const CapturedOp& op, const OpCall& call);
  // If the op needs no check, counts it and returns true.
  bool skip(const CapturedOp& op);
  void count_left_out(int64_t ops);
  void note_missed_filters();
  void after_optimizer_step();
  [[nodiscard]] Moment now(uint32_t site, Phase phase) const {
    return {site, sequence_, training_.step_of(phase), phase};
  }

  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  std::atomic<uint64_t> births_ = 0;
  std::atomic<int64_t> sinks_ = 0;
  std::atomic<int64_t> wants_steps_until_ = 0;
  std::atomic<int64_t> exchanges_ = 0;
  std::string attempt_;
  std::map<std::string, int64_t> turns_;  // by channel
  RecordingOptions options_;
  uint32_t recording_number_ = 0;
  bool forked_ = false;

  SiteTable sites_;
  KernelRuns kernel_runs_{sites_};
  Lineage lineage_{*this};
  Reproducers reproducers_{sites_, options_};
  Measurements measurements_{sites_};
  TrainingTracker training_;
  Scope scope_;
  std::atomic<bool> filters_ = false;  // whether the scope leaves anything out
  std::atomic<bool> has_skipped_ = false;
  std::atomic<bool> doubts_state_ = false;
  std::unique_ptr<JournalWriter> journal_writer_;  // made on first use, since most forked children run no op
  StreamOf stream_of_ = nullptr;
  std::unique_ptr<device::Backend> stand_in_;
  std::unique_ptr<DeviceOps> device_ops_;  // made for the first op on a device
  std::string device_failure_;             // why that failed
  bool has_parents_gpu_ =
      false;  // CUDA does not survive a fork, so the tensors there are the parent's concern
  std::atomic<bool> defers_ = false;
  bool is_owed_results_ = false;  // as of the last wait for them all
  HostCopies::Source copy_source_;
  // A program may stop running ops while results still arrive, and then be killed.
  Ticker results_ticker_;
  uint64_t sequence_ = 0;
  uint64_t storages_ = 0;
  const Place* place_ = nullptr;  // of the op that lineage is following
  std::vector<ValueId> input_ids_;
};

}  // namespace whynan
