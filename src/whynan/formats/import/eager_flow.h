#pragma once

#include <bitset>

#include "whynan/formats/import/dump_journal.h"
#include "whynan/formats/import/frames.h"
#include "whynan/training/training_tracker.h"

namespace whynan::tfdbg {

// Follows values through a dump's eager executions, by their tensor ids, in bounded memory.
class EagerFlow {
 public:
  EagerFlow(DumpJournal& journal, Frames& frames) : journal_(journal), frames_(frames) {}

  [[nodiscard]] Origins origins_of_inputs(const BriefExecution& execution) const;
  // For a call of a function, `inside` is what its ops may have returned. Throws Error for a bad summary.
  void record(const BriefExecution& execution, const TfOp& op, const Inflow& inside);
  // What no op went on to use was a result.
  void finish();

  // Ids below this one, if unknown, are of tensors whose records were dropped.
  int64_t first_kept_id = 0;

 private:
  struct Tensor {
    int64_t id = -1;
    SummarisedValue value;
    Moment made;
    uint64_t last_use = 0;
    bool may_be_result = false;  // and not yet used
    std::array<int64_t, 2> made_from{-1, -1};
  };

  static constexpr size_t kLatestTensors = 1 << 15;
  static constexpr size_t kMarks = 1 << 18;

  static size_t place_of(int64_t id) { return static_cast<uint64_t>(id) % kLatestTensors; }
  static size_t mark_of(int64_t id) { return static_cast<uint64_t>(id) % kMarks; }
  [[nodiscard]] const Tensor* find(int64_t id) const;
  [[nodiscard]] Origins passed_by_identity(int64_t id, bool in_update) const;
  uint32_t site_of(const BriefExecution& execution, const TfOp& op);
  uint32_t derivative_site(const BriefExecution& execution, uint32_t site);
  void report_training(const BriefExecution& execution, const TfOp& op, Phase phase);
  void begin_forward();
  void judge_inputs(const BriefExecution& execution, const TfOp& op, const Moment& now);
  std::vector<Inflow> inflows_of(const BriefExecution& execution, const TfOp& op, bool in_update);
  void note_aliases(const BriefExecution& execution, std::span<const Inflow> inflows);
  void retire(const Tensor& tensor);
  void forget_old_tensors();

  DumpJournal& journal_;
  Frames& frames_;
  std::unordered_map<uint64_t, uint32_t> sites_;  // by a hash of the op and its frames
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> derivative_sites_;
  std::vector<Tensor> latest_;               // by the low bits of the id
  std::unordered_map<int64_t, Tensor> bad_;  // these are kept for longer
  std::bitset<kMarks> may_be_bad_;           // spares most ids a lookup in `bad_`, which misses the cache
  std::vector<Observation> observations_;    // these two only lend their memory to each record
  std::vector<Tensor> outputs_;
  int64_t last_bad_id_ = -1;
  int64_t loss_candidate_ = -1;
  TrainingTracker training_;
};

}  // namespace whynan::tfdbg
