#pragma once

#include <atomic>
#include <mutex>

#include "whynan/analysis/report.h"
#include "whynan/capture/c_api.h"
#include "whynan/capture/journal_keeper.h"
#include "whynan/capture/step_counter.h"
#include "whynan/health/scan.h"
#include "whynan/lineage/lineage.h"

namespace whynan {

// A storage as adapters hold it.
struct TrackedStorage : Storage {
  uint32_t recording = 0;      // what it remembers holds only for this one
  bool from_gradient = false;  // a gradient, or what an update made of one
};

// One op as the recorder takes it.
struct CapturedOp {
  const WhynanCall& raw;
  std::span<Operand> inputs;
  std::span<Operand> outputs;
};

// The one recorder of a process. It checks each op's outputs, runs lineage and writes the trace. Thread-safe;
// outside a recording it does nothing.
class Recorder final : private Ledger {
 public:
  static Recorder& instance();

  // A place in the recording from which a verdict may be asked.
  struct Mark {
    uint64_t sequence = 0;
    int64_t ops = 0;
  };

  void start(RecordingOptions options);
  void finish();
  [[nodiscard]] bool is_recording() const { return recording_; }
  Mark mark();
  // With `live`, what the program may yet skip or a loss scaler pardon is not a fault.
  Report report(const Mark& since, bool live);

  const Op& define_op(const std::string& name, bool elementwise);
  uint32_t define_stack(Stack stack);
  void use_pool(int (*threads)(), ParallelFor parallel_for);

  // If so, as nearly always, `before` has nothing to save.
  bool has_clean_inputs(const WhynanCall& call);
  SavedInputs before(const CapturedOp& op);
  // Whether an operand's storage now holds the origin of a non-finite value.
  bool after(const CapturedOp& op, SavedInputs* saved);
  void failed(const CapturedOp& op, std::string_view message);

  // These two let a hook skip gathering its tensors.
  [[nodiscard]] bool saw_non_finite() const { return births_ > 0; }
  [[nodiscard]] bool suspects_state() const { return lineage_.suspects_state(); }
  [[nodiscard]] int64_t sink_count() const { return sinks_; }

  void judge(SinkKind kind, uint32_t stack, const std::string& op, std::span<Operand> tensors,
             std::span<const std::string> names);
  void outside_error(uint32_t stack, const std::string& op, BirthKind kind);
  void crashed();
  void expect_optimizer();
  void optimizer_stepped();
  int64_t step();
  void loss_scale(int64_t step, double scale, bool skipped);
  void unwatched(const std::string& what, bool whole);

 private:
  Recorder();

  [[nodiscard]] SiteHints hints(uint32_t site) const override { return sites_.hints(site); }
  void add_birth(Birth& birth) override;
  void add_sink(const Birth& birth, Sink sink) override;

  // Runs `work` under the lock, if a recording is going on.
  template <class Work>
  void while_recording(Work work);
  JournalKeeper& keeper();
  void enrol(std::span<Operand> operands);
  [[nodiscard]] Phase phase_of(const CapturedOp& op) const;
  OpCall prepare(const CapturedOp& op);
  void follow_training(const CapturedOp& op, const Moment& moment);
  bool wants_histogram(const OpCall& call);
  void measure(Operand& output, std::optional<uint64_t>& hash) const;
  [[nodiscard]] Moment now(uint32_t site, Phase phase) const {
    const bool is_update = phase == Phase::kBackward || phase == Phase::kOptimizer;
    return {site, sequence_, is_update ? steps_.step() : steps_.forward_step(), phase};
  }

  std::mutex mutex_;
  std::atomic<bool> recording_ = false;
  std::atomic<bool> sampling_ = false;
  std::atomic<uint64_t> births_ = 0;
  std::atomic<int64_t> sinks_ = 0;
  RecordingOptions options_;
  uint32_t recording_number_ = 0;
  bool forked_ = false;
  int (*pool_threads_)() = nullptr;
  ParallelFor parallel_for_ = nullptr;

  SiteTable sites_;
  Lineage lineage_{*this};
  StepCounter steps_;
  std::unique_ptr<JournalKeeper> keeper_;  // made on first use, since most forked children run no op
  uint64_t sequence_ = 0;
  uint64_t storages_ = 0;
  std::vector<ValueId> input_ids_;
  std::vector<OutputView> output_views_;
};

}  // namespace whynan
