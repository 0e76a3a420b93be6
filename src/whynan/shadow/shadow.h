#pragma once

#include <set>

#include "whynan/shadow/budget.h"
#include "whynan/shadow/lines.h"
#include "whynan/shadow/replay.h"
#include "whynan/shadow/target.h"

namespace whynan::shadow {

// Where a shadow's sites are defined, and its facts go.
class Log {
 public:
  virtual ~Log() = default;
  virtual Stack stack_of(uint32_t site) = 0;
  virtual void add(Rounding rounding) = 0;
  virtual void add(const RoundingProfile& profile) = 0;
  virtual void count_ops(int64_t count) = 0;
};

// One op that the program has run.
struct Call {
  std::unique_ptr<Operation> operation;
  const OpTraits* traits = nullptr;  // they outlast the shadow
  uint32_t site = 0;
  bool is_backward = false;
  bool is_differentiable = false;
  std::vector<Value*> inputs;
  std::vector<Value> outputs;  // with their types and sizes
  int64_t read_elements = 0;
};

// Follows rounding error through one runtime's ops.
//
// An adapter hands over each op in a form that can be run again, and the ops become a graph. Nothing is
// computed until a value reaches a sink. Then the ops that led to it are run in a wider type, which gives its
// *shadow*. If the real value is far from that, an Investigation looks for the line to blame. The shadows of
// values that the program still has are cached, so that each op is run once and accumulators keep theirs.
//
// The shadow follows the program's real decisions: indices, masks, random numbers and integers are leaves.
//
// Not thread-safe.
class Shadow {
 public:
  // With `advised`, the first pass of a model ranks its modules for that type, whatever it costs.
  Shadow(Log& log, bool is_unlimited, DType advised = DType::kUnknown);

  // What the adapter is to do after `follow`.
  enum class Next : uint8_t {
    kNothing,
    kJudgeRanking,  // of the first input
    kJudgeOutcome,  // the first output, which it then releases
  };

  // Whether `follow` has any use for an op with these traits.
  static bool can_follow(const OpTraits& traits);
  // Before an op overwrites a tensor. If so, the adapter has to keep a copy of a leaf there.
  [[nodiscard]] bool follows_write(DType dtype, int64_t elements, std::span<Value* const> inputs) const;
  // If not, the graph has to start anew.
  bool has_room_for_copy(int64_t bytes);
  // The program is about to take memory, and may count on what it has let go of.
  void recount() { uncounted_bytes_ = budget_.history_bytes(); }
  // Before an adapter runs a compiled call again on copies of its inputs, to hand over its ops.
  bool wants_replay(int64_t ops, int64_t input_bytes);

  // The caller has a hold on each value that it gets. An output that is not followed gets null.
  Value* add_leaf(TensorPtr tensor, DType dtype, int64_t elements);
  Next follow(Call call, std::span<Value*> outputs);
  // For values that have only changed their layout, with no op of the program's.
  Value* follow_move(std::unique_ptr<Operation> operation, Value* input, int64_t elements);
  void hold(Value* value) { graph_.hold(value); }
  void release(Value* value);
  // Of a result that is one number. Later ones from its site are measured against the largest.
  void note_number(const Value& value, double number);

  // Whether its shadow could differ from it.
  static bool is_inexact(const Value& value) { return !value.node->is_exact; }
  // The real values are read only if there is room for the shadow.
  void judge(Target target, const Tensor& real);
  // All that a backward pass has left. The real values are read one at a time.
  void judge_gradients(std::span<Value* const> gradients, std::span<const TensorPtr> real);
  // For what an adapter does on the shadow's behalf, such as running a compiled call again op by op.
  void note_work(int64_t work) { budget_.note_work(work); }
  void note_pass() { budget_.note_pass(); }
  [[nodiscard]] const Budget& budget() const { return budget_; }

  // 0 to go on. Otherwise the adapter releases all its values, and lets so many ops pass, less one.
  int64_t ops_to_rest();

 private:
  struct Suspicions {
    int64_t count = 0;
    int64_t next = 0;  // the count at which it is investigated
  };

  Node node_for(Call& call) const;
  [[nodiscard]] bool ends_feedback(const Node& node) const;
  // Calls `use(index, shadow)` for each value. False if there was no room, or an op failed.
  bool evaluate(const Slice& slice, size_t count, const std::function<void(size_t, const Tensor&)>& use);
  [[nodiscard]] bool is_worth_blaming(Target& target, const HostValues& shadow);
  void judge_part_that_fits(const Slice& slice, uint32_t sink_site);
  void judge_accumulators();
  void investigate(Target target, bool blames);
  void advise(const Target& target);
  int64_t room_for(const Slice& slice);

  Log& log_;
  DType advised_;
  Budget budget_;
  Graph graph_;
  Lines lines_;
  std::unordered_set<Value*> accumulators_;
  std::unordered_map<uint32_t, double> peaks_;                      // by site
  std::map<std::pair<uint32_t, uint32_t>, Suspicions> suspicions_;  // by the sites of the sink and the value
  std::set<Lines::Line> blamed_;
  double peak_loss_ = 0;
  double peak_gradient_ = 0;
  int64_t uncounted_bytes_ = 0;  // that the program has made since the leaves were counted
  int investigations_ = 0;       // in this sample
  bool must_restart_ = false;
  bool has_profile_ = false;
  bool has_advised_ = false;
  bool is_updating_ = false;      // from the end of a backward pass to the next pass
  bool follows_updates_ = false;  // the weights are coarse, and few enough
};

}  // namespace whynan::shadow
