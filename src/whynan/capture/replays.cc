#include "whynan/capture/replays.h"

#include <bit>

namespace whynan {
namespace {

using Clock = std::chrono::steady_clock;

// What a process may spend on calls that look like earlier ones.
constexpr auto kFreeTime = std::chrono::seconds(2);
constexpr int kShareOfTime = 50;
// After that, one in so many at most.
constexpr uint64_t kLeastPeriod = 64;
constexpr size_t kMostLikenesses = 256;

const Clock::time_point kLoaded = Clock::now();
std::atomic<Clock::rep> spent = 0;

bool has_time() { return Clock::duration(spent) < kFreeTime + (Clock::now() - kLoaded) / kShareOfTime; }

// Which values hold which classes, and where those of the inputs were born.
std::vector<int64_t> looks_of(const Replays::Call& call) {
  std::vector<int64_t> looks(call.tripped.begin(), call.tripped.end());
  looks.push_back(call.place.stack);  // a library's function is called from many lines
  for (Value& input : call.inputs) {
    Values::instance().identify(input);
    for (const OriginPtr& origin : Values::instance().origins_of(input))
      looks.push_back(origin ? origin->birth->record.site : 0);
  }
  for (const Value& output : call.outputs) {
    const Health health = is_inexact(output.view.dtype) ? check(output.view, {.threads = 1}) : Health{};
    for (const ValueClass kind : kBadClasses) looks.push_back(holds(health, kind) ? 1 : 0);
  }
  return looks;
}

}  // namespace

bool Replays::is_due(const Call& call) {
  const std::vector<int64_t> looks = looks_of(call);
  const std::lock_guard lock(mutex_);
  start_ = Clock::now();
  const auto like = seen_.find(looks);
  if (like == seen_.end()) return true;
  const uint64_t calls = ++like->second.calls;
  if (has_time() || (calls >= kLeastPeriod && std::has_single_bit(calls))) return true;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    if (!Values::instance().inherit(call.outputs[index], like->second.origins[index])) return true;
  }
  Recorder::instance().unwatched("compiled calls that were not replayed, as they looked like earlier ones",
                                 false);
  return false;
}

void Replays::settle(const Call& call, std::span<Value> replayed) {
  static const Op& compiled = Recorder::instance().define_op(std::string(kCompiledOp), false);
  Values& values = Values::instance();
  std::vector<Values::Origins> origins;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    Value& output = call.outputs[index];
    if (index >= replayed.size() || !values.inherit(output, replayed[index])) {
      // Rounding may turn the replay's infinity into the call's NaN, and that is still the same fault.
      const bool has_twin = index < replayed.size() && replayed[index].has_origins();
      values.observe({.op = &compiled, .stack = call.place.stack},
                     has_twin ? replayed.subspan(index, 1) : call.inputs, {&output, 1});
    }
    origins.push_back(values.origins_of(output));
  }
  const std::vector<int64_t> looks = looks_of(call);
  const std::lock_guard lock(mutex_);
  if (seen_.size() == kMostLikenesses) seen_.clear();
  const auto [like, is_new] = seen_.try_emplace(looks);
  like->second.origins = std::move(origins);
  if (!is_new) spent += (Clock::now() - start_).count();
}

}  // namespace whynan
