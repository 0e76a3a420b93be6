#include "whynan/replay/replays.h"

namespace whynan {
namespace {

// Which values hold which classes, and where those of the inputs were born.
std::vector<int64_t> signature_of(const Replays::Call& call) {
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
    // An output that is nothing but NaN is judged otherwise than one with gaps.
    looks.push_back(health.has_nan && health.largest == 0 ? 1 : 0);
  }
  return looks;
}

}  // namespace

bool Replays::is_spot_check_due(std::span<const Value> inputs) {
  std::vector<ReplayCache::Input> views;
  for (const Value& input : inputs) views.push_back({input.view});
  return cache_.is_spot_check_due(views);
}

bool Replays::is_due(const Call& call) {
  int64_t elements = 0;
  for (const Value& input : call.inputs) elements += element_count(input.view.shape);
  const std::optional<ReplayCache::Outcome> like = cache_.stand_in_for(signature_of(call), elements);
  if (!like) return true;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    if (!Values::instance().inherit(call.outputs[index], like->origins[index])) return true;
  }
  ReplayCache::count_as_unwatched();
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
  cache_.remember(signature_of(call), {std::move(origins)});
}

}  // namespace whynan
