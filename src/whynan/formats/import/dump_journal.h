#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "whynan/formats/import/dumped_ops.h"
#include "whynan/formats/import/tf_ops.h"
#include "whynan/formats/tfdbg/summary_vectors.h"
#include "whynan/trace/reader.h"

namespace whynan::tfdbg {

inline bool is_integer(DType dtype) {
  return info(dtype).kind == DTypeKind::kSigned || info(dtype).kind == DTypeKind::kUnsigned;
}

// One recorded output.
struct Observation {
  Reading reading;
  std::optional<TensorView> elements;

  // With `may_wait`, a healthy tensor that borrows its elements is only checked, so they have to last.
  static Observation of_tensor(const tf::Tensor& tensor, bool may_wait = false);
  // Throws Error for a vector that is not of this mode.
  void read(Mode mode, const tf::Tensor& tensor, bool may_wait = false);

  // Reuses the memory of `value`, and leaves its origins alone.
  void store_in(SummarisedValue& value) const;
};

// Turns what a dump says of one process into the records of a trace.
class DumpJournal final : private Ledger {
 public:
  // With `events`, every op is also handed over as an Event, until it returns false.
  DumpJournal(Journal& journal, const EventHandler* events);

  const TfOp& op(std::string_view type);
  uint32_t add_stack(Stack stack);
  uint32_t add_site(Site site);
  [[nodiscard]] const Journal& journal() const { return journal_; }
  // Merges a gap with any of the same text.
  void add_gap(const std::string& what, int64_t count = 1, bool whole = false);

  uint64_t next_sequence() { return ++sequence_; }
  [[nodiscard]] uint64_t sequence() const { return sequence_; }
  uint64_t new_storage() { return ++storages_; }
  [[nodiscard]] Moment now(uint32_t site) const {
    return {site, sequence_, step.value_or(0), journal_.site(site).phase};
  }

  void count(const SummarisedValue& output);
  [[nodiscard]] bool wants_events() const { return events_ != nullptr; }
  [[nodiscard]] bool is_stopped() const { return stopped_; }
  void add_event(uint32_t site, std::vector<ValueId> inputs, std::vector<Output> outputs);
  static Output output_of(const SummarisedValue& value, const Observation& observation);

  // Whether a value still needs its origin.
  [[nodiscard]] bool follows(const SummarisedValue& value) const { return value.is_bad() && !ruined_; }
  // An op that reads `value` may be one of its sinks. `variable` names what it writes to.
  void judge_use(const TfOp& user, const Moment& now, const SummarisedValue& value,
                 const std::string& variable = "");
  // A forward value that no forward op went on with. It was the loss, if its birth or the derivative of that
  // birth's op turns out to harm a variable.
  void add_dead_end(const Moment& made, const SummarisedValue& value);
  // Once the weights are ruined nearly every value is NaN, but the call in which that happens is followed
  // whole.
  void end_call() { ruined_ = lineage.weights_are_ruined(); }
  void finish();

  DumpedOps lineage{*this};
  std::optional<int64_t> step;
  Origins in_variables;       // what was written to any variable
  Origins in_data_sets;       // what their own functions returned
  bool lost_records = false;  // a circular buffer is known to have dropped some

 private:
  [[nodiscard]] SiteHints hints(uint32_t site) const override { return hints_[journal_.site(site).stack]; }
  void find_losses();
  void add_birth(Birth& birth) override;
  void add_sink(const Birth& birth, Sink sink) override;

  Journal& journal_;
  const EventHandler* events_;
  std::deque<std::string> op_types_;
  std::unordered_map<std::string_view, TfOp> ops_;
  std::vector<SiteHints> hints_{1};
  std::map<uint32_t, int64_t> birth_counts_;
  std::map<std::pair<uint32_t, SinkKind>, int64_t> sink_counts_;
  uint64_t sequence_ = 0;
  uint64_t storages_ = 0;
  uint64_t births_ = 0;
  bool stopped_ = false;
  bool ruined_ = false;
  std::deque<std::pair<Birth, Sink>> dead_ends_;
};

}  // namespace whynan::tfdbg
