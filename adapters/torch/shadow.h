#pragma once

#include "watched_call.h"
#include "whynan/shadow/shadow_api.h"

// Hands ops to the shadow, which follows rounding error. See whynan/shadow/shadow.h.
namespace whynan::torch_adapter::shadow {

// Not exact, since threads count it down with no lock.
inline std::atomic<int64_t> ops_to_rest = INT64_MAX;
inline bool is_following() { return ops_to_rest.load(std::memory_order_relaxed) == 0; }

// Null turns it off.
void start(const WhynanShadowApi* given);
// The program reads the tensor's values. `op` says how.
void judge_result(const at::Tensor& tensor, const void* op);
// The tensor was made from Python's numbers, and `exact` has those in float64. `op` is a cast.
void follow_conversion(const at::Tensor& exact, const at::Tensor& tensor, const void* op);
// Whether a call of compiled code is to be replayed for the shadow. That takes copies of its inputs.
bool wants_replay(int64_t ops, int64_t input_bytes);
// The tensor is the result of compiled code, and `twin` that of a replay.
void take_from_twin(const at::Tensor& tensor, const at::Tensor& twin, bool is_gradient);
// Of the memory that only the shadow still holds, if that is much.
void let_go();
// Unknown code is about to write it.
void before_unseen_write(const at::Tensor& tensor);

// One op, which runs between the constructor and `finish`.
class Call {
 public:
  Call(const c10::OperatorHandle& op, const Arguments& arguments) : op_(op), arguments_(arguments) {
    const int64_t rest = ops_to_rest.load(std::memory_order_relaxed);
    if (rest > 0) {
      ops_to_rest.store(rest - 1, std::memory_order_relaxed);
    } else {
      begin();
    }
  }

  [[nodiscard]] bool has_begun() const { return has_begun_; }
  // Only if it has begun.
  void finish(Results results, const CallFacts& facts);

 private:
  void begin();

  const c10::OperatorHandle& op_;
  const Arguments& arguments_;
  bool has_begun_ = false;
  bool is_followed_ = false;
};

}  // namespace whynan::torch_adapter::shadow
