#pragma once

#include "whynan/record/recorder.h"
#include "whynan/record/value_table.h"

namespace whynan {

// The recorder's front for runtimes whose tensors never change. Any thread may call it; nothing throws.
class Values {
 public:
  // As WhynanCall's.
  struct Rerun {
    bool (*run)(void* context, double* const* inputs, size_t output, double* result, size_t count);
    void* context;
  };

  static Values& instance();

  // An op that has run. Each value has its storage afterwards.
  void observe(const Place& place, std::span<Value> inputs, std::span<Value> outputs, Rerun rerun = {});
  void failed(const Place& place, std::span<Value> inputs);
  // A compiled program of `ops` ops has run. If its outputs are finite, that is recorded and true returned.
  bool passes(const Place& call, std::span<Value> outputs, int64_t ops);
  // An op whose outputs the caller has found finite.
  void passed(const Place& place, std::span<Value> outputs, std::span<const Health> healths);
  // A value from outside the runtime, such as a batch.
  void introduce(uint32_t stack, Value& value);
  // A graph's loop has read its condition, which is one truth value.
  void loop_tested(uint32_t stack, Value& condition);
  // `names` is empty, or has one for each value.
  void judge(SinkKind kind, uint32_t stack, const std::string& op, std::span<Value> values,
             std::span<const std::string> names = {}, bool differentiable = false);

  // Gives the value its storage, with the origins of the value that it is a copy of, if any.
  // Unless `thoroughly`, only its home is looked up.
  void identify(Value& value, bool thoroughly = true);
  using Origins = std::array<OriginPtr, 3>;  // for each class
  Origins origins_of(Value& value);
  // For a value that no observed op gave. False, and nothing done, if it has a class that `origins` lacks.
  bool inherit(Value& value, const Origins& origins);
  // The same, element by element if the two are equal.
  bool inherit(Value& value, Value& twin);

  // If not, no value can do harm.
  [[nodiscard]] bool holds_origins() const { return holds_origins_; }
  void next_step();
  void clear();

 private:
  Values();

  template <class Work>
  void locked(Work work) noexcept;
  void look_up(Value& value, bool thoroughly);
  void keep(const Value& value);
  bool adopt(Value& value, const Health& health, const Origins& origins);
  void record(const Place& place, std::span<Value> inputs, std::span<Value> outputs,
              std::span<const Health> healths, Rerun rerun);

  std::mutex mutex_;
  ValueTable table_;
  std::atomic<bool> holds_origins_ = false;
  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
};

}  // namespace whynan
