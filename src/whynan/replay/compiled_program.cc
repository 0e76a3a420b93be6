#include "whynan/replay/compiled_program.h"

#include <fmt/format.h>

#include <algorithm>

#include "whynan/base/thresholds.h"

namespace whynan {
namespace {

using Origins = CompiledCall::Origins;
using Outcome = CompiledProgram::Outcome;

bool covers(const Origins& origins, const Operand& output) {
  return std::ranges::all_of(kBadClasses,
                             [&](ValueClass kind) { return !holds(output.health, kind) || origins[kind]; });
}

bool has_origins(const Operand& tensor) { return tensor.storage != nullptr && tensor.storage->taint; }

bool has_nan(const Operand& tensor) { return has_origins(tensor) && origins_by_class(tensor)[kNan]; }

bool is_decided_by_nan(const Operand& tensor) {
  return tensor.storage != nullptr && (tensor.storage->decided_by || tensor.storage->compared);
}

std::shared_ptr<TrackedStorage> copy_decision(const TrackedStorage& from) {
  auto copy = std::make_shared<TrackedStorage>();
  copy->recording = from.recording;
  copy->scanned = true;
  copy->decided_by = from.decided_by;
  copy->decided_at = from.decided_at;
  copy->compared = from.compared;
  return copy;
}

// Which values hold which classes, and where those of the inputs were born.
ReplayCache::Signature signature_of(const CompiledCall& call) {
  // A library's function is called from many lines.
  ReplayCache::Signature signature{call.place.stack, call.variant, std::ssize(call.outputs)};
  for (const Operand& output : call.outputs) {
    for (const ValueClass kind : kBadClasses) signature.push_back(holds(output.health, kind) ? 1 : 0);
    // An output that is nothing but NaN is judged otherwise than one with gaps.
    signature.push_back(output.health.has_nan && output.health.largest == 0 ? 1 : 0);
  }
  for (const auto& [probe, kind] : call.trips) signature.insert(signature.end(), {probe, kind});
  for (const OriginPtr& origin : call.taken) signature.push_back(-1 - int64_t{origin->birth->record.site});
  return signature;
}

// Whether the replay has met the call's fault. Rounding may turn its infinity into the call's NaN.
bool reproduces(const Replay& replay, const CompiledCall& call) {
  const std::vector<OriginPtr> met = origins_in(replay.twins);
  Origins masks;
  for (const OriginPtr& origin : met) masks[origin->value_class] = origin;
  return !are_masks(met) ||
         std::ranges::all_of(call.outputs, [&](const Operand& output) { return covers(masks, output); });
}

// Whether the replay too has a bad value, from an op that it did not see.
bool has_unseen_birth(const Replay& replay) {
  return std::ranges::any_of(replay.twins, [](const Operand& twin) {
    return origins_in({&twin, 1}).empty() &&
           (twin.is_readable() ? check_if_inexact(twin.view) : twin.health).has_non_finite();
  });
}

bool is_close(const Operand& output, const Operand& twin) {
  if (twin.storage == nullptr || output.view.dtype == DType::kUnknown) return true;
  if (!std::ranges::equal(output.view.shape, twin.view.shape)) return false;
  const double tolerance = threshold::kReplayTolerance * output.health.largest + threshold::kReplayNoise;
  if (!output.is_readable()) return std::abs(output.health.largest - twin.health.largest) <= tolerance;
  return std::ranges::equal(
      values_of(output.view, output.view.shape), values_of(twin.view, twin.view.shape),
      [&](double real, double replayed) { return std::abs(real - replayed) <= tolerance; });
}

// Indices and truth values change with the least rounding, so they count only where there is nothing else.
bool agree(const CompiledCall& call, const Replay& replay) {
  const bool gives_floats = std::ranges::any_of(call.outputs, &Operand::has_values);
  return std::ranges::equal(call.outputs, replay.twins, [&](const Operand& output, const Operand& twin) {
    return output.has_values() != gives_floats || is_close(output, twin);
  });
}

Replay replay_until_reproduced(const CompiledCall& call, Replayer& replayer, const Trial& trial) {
  struct Leave {
    ~Leave() { Recorder::hold_sinks(nullptr); }
  } const leave;
  trial.join();
  for (int draws = 1;; ++draws) {
    Replay replay = replayer.run(trial);
    if (replay.twins.size() != call.outputs.size()) {
      replay.alive.insert(replay.alive.end(), replay.twins.begin(), replay.twins.end());
      replay.twins.clear();
      replay.is_exact = false;
    }
    if (!replay.can_redraw || draws == threshold::kMaxDraws || replay.twins.empty() ||
        reproduces(replay, call))
      return replay;
  }
}

void judge_twins(SinkKind kind, const CompiledCall& call, std::vector<Operand> twins) {
  std::erase_if(twins, [&](const Operand& twin) {
    return !has_origins(twin) || (kind == SinkKind::kDecision && !origins_by_class(twin)[kNan]);
  });
  Recorder::instance().judge(kind, call.place.stack, call.place.op->name, twins,
                             std::vector<std::string>(twins.size()));
}

Outcome give_origins(CompiledCall& call, const Replay& replay) {
  // An exact replay that stays finite proves that the compiler is at fault.
  const bool is_proof =
      replay.is_exact && replay.obstacle.empty() && call.gives_non_finite() && !has_unseen_birth(replay);
  Place place = replay.refused_at.value_or(call.place);
  if (is_proof)
    place.op = &Recorder::instance().define_op(std::string(kCompiledOp), false, place.backward ? "sum" : "");

  call.record();
  std::vector<size_t> left;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    const Operand* twin = replay.twins.empty() ? nullptr : &replay.twins[index];
    const Origins origins = twin != nullptr ? origins_by_class(*twin) : Origins{};
    if (covers(origins, call.outputs[index])) {
      if (twin != nullptr && twin->storage != nullptr) call.inherit(index, *twin);
    } else if (!are_masks(origins)) {
      call.follow(place, {twin, 1}, {&index, 1});
    } else {
      left.push_back(index);
    }
  }
  if (left.empty()) return replay.obstacle.empty() ? Outcome::kExplained : Outcome::kUnexplained;
  std::vector<Operand> sources(call.inputs.begin(), call.inputs.end());
  std::ranges::copy_if(replay.twins.empty() ? replay.alive : replay.twins, std::back_inserter(sources),
                       has_origins);
  call.follow(place, sources, left);
  return is_proof ? Outcome::kExplained : Outcome::kUnexplained;
}

void count_as_not_replayed() {
  Recorder::instance().unwatched("compiled calls that were not replayed, as they looked like earlier ones",
                                 false);
}

}  // namespace

bool CompiledProgram::is_spot_check_due(std::span<const ReplayCache::Input> inputs) {
  if (cache_.is_spot_check_due(inputs)) return true;
  if (facts_.size.risk != Risk::kCommon || facts_.gap == "") return false;
  Recorder::instance().unwatched(
      facts_.gap ? *facts_.gap
                 : fmt::format("calls of {} in which harm could hide, and no probe could be put; {}",
                               facts_.name, facts_.advice),
      true);
  return false;
}

bool CompiledProgram::stand_in(CompiledCall& call, const ReplayCache::Signature& signature) {
  int64_t elements = 0;
  for (const Operand& input : call.inputs) elements += input.elements();
  const std::optional<ReplayCache::Outcome> like = cache_.stand_in_for(signature, elements);
  if (!like || !std::ranges::equal(like->origins, call.outputs, covers)) return false;
  // Where a mask and an overflow give the same infinity, only the inputs show that something is new.
  const bool gives_neg_inf =
      std::ranges::any_of(call.outputs, [](const Operand& output) { return holds(output.health, kNegInf); });
  const bool has_spot_checks = like->is_plain && facts_.size.risk != Risk::kNone;
  if (has_spot_checks ? is_spot_check_due(call.spot_check_inputs())
                      : gives_neg_inf && cache_.is_spot_check_due(call.spot_check_inputs(), true))
    return false;
  if (!like->is_plain) count_as_not_replayed();
  call.record();
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    if (!like->decided[index]) {
      call.inherit(index, like->origins[index]);
      continue;
    }
    // The program may read only this call's result.
    const std::shared_ptr<TrackedStorage> decision = copy_decision(*like->decided[index]);
    Operand twin = call.outputs[index];
    twin.storage = decision.get();
    call.inherit(index, twin);
  }
  return true;
}

// For a call whose results were finite. False if the replay has met something that the call has not.
bool CompiledProgram::accept(const CompiledCall& call, Replay& replay, HeldSinks& held) const {
  bool has_birth = false;
  bool has_overflow = false;
  const auto note = [&](const Birth& birth) {
    has_birth = has_birth || held.is_for(birth);
    has_overflow = has_overflow || (held.is_for(birth) && birth.kind == BirthKind::kOverflow);
  };
  for (const auto& [birth, sink] : held.sinks) note(birth);
  for (const Operand& twin : replay.twins) {
    if (twin.storage == nullptr) continue;
    for (const OriginPtr& origin : origins_in({&twin, 1})) note(origin->birth->record);
    if (twin.storage->decided_by) note(twin.storage->decided_by->birth->record);
    if (twin.storage->compared) note(twin.storage->compared->origin->birth->record);
  }
  // A compiler may keep float16 values in float32. In a wider type, only a fused kernel avoids an overflow.
  const bool may_differ = facts_.has_float16 ? has_birth : has_overflow && replay.is_exact;
  const bool is_forecast = facts_.has_float16 && facts_.is_portable;
  // Indices are often equal by chance, so they do not show that float16 has really overflowed.
  const bool is_unproven =
      is_forecast && has_overflow && std::ranges::none_of(call.outputs, &Operand::has_values);
  // Its runtime has fused kernels that drop a NaN, which is another way to end in other results.
  const bool has_lost_nan = facts_.is_portable && !is_forecast && std::ranges::any_of(replay.twins, has_nan);
  const bool differs = may_differ && !has_lost_nan && (is_unproven || !agree(call, replay));
  if (differs && !is_forecast) {
    if (!held.sinks.empty())
      Recorder::instance().unwatched(
          fmt::format("the inside of {}, whose replay gave other results", facts_.name), false);
    return false;
  }

  for (auto& [birth, sink] : held.sinks) {
    if (differs) sink.kind = SinkKind::kLatent;
    Recorder::instance().release(birth, std::move(sink));
  }
  if (differs) judge_twins(SinkKind::kLatent, call, replay.twins);
  return !differs;
}

void CompiledProgram::note_obstacle(const CompiledCall& call, const std::string& obstacle) const {
  const bool hides_harm = facts_.size.risk == Risk::kCommon;
  const bool takes_only_masks = call.takes_only_masks();
  // What the outputs hold is still followed. What stays inside is lost, unless it looks like a mask.
  const bool is_lost = (hides_harm && !takes_only_masks) ||
                       std::ranges::any_of(call.trips, [](const auto& trip) { return trip.kind != kNegInf; });
  if (is_lost) {
    Recorder::instance().unwatched(
        fmt::format("what a non-finite value did inside {}, which could not be replayed ({}); {}",
                    facts_.name, obstacle, facts_.advice),
        true);
  } else if (hides_harm || !takes_only_masks || call.gives_non_finite() || !call.trips.empty()) {
    Recorder::instance().unwatched(
        fmt::format("the inside of {}, which could not be replayed ({})", facts_.name, obstacle), false);
  }
}

Outcome CompiledProgram::examine(CompiledCall& call, Replayer& replayer, bool is_due) {
  const ReplayCache::Signature signature = signature_of(call);
  if (!is_due && stand_in(call, signature)) return Outcome::kStoodIn;

  // An infinity in a probe may be a mask, and does not show that float16 has really overflowed.
  const bool is_forecast = facts_.has_float16 && facts_.is_portable;
  const bool has_tripped =
      std::ranges::any_of(call.trips, [&](const auto& trip) { return !is_forecast || trip.kind == kNan; });
  const bool shows_trouble = call.gives_non_finite() || has_tripped || call.is_flagged;
  HeldSinks held{.older_births = Recorder::instance().birth_count()};
  Replay replay = replay_until_reproduced(call, replayer, {shows_trouble ? nullptr : &held});
  cache_.count_ops(replay.ops);
  const bool is_accepted = shows_trouble || accept(call, replay, held);
  if (!is_accepted) replay.twins.clear();
  // Only a replay that has gone the way of the call makes up for the checks that the call lacks.
  const bool has_strayed =
      !replay.obstacle.empty() || !replay.is_exact || (!is_accepted && !facts_.has_float16);
  if (has_strayed && !facts_.gap.value_or("").empty()) Recorder::instance().unwatched(*facts_.gap, true);
  // If the replay ends in NaN, but the call gave numbers, a fused kernel has dropped it, so they are
  // arbitrary.
  if (facts_.is_portable && replay.is_exact && !call.gives_non_finite())
    judge_twins(SinkKind::kDecision, call, replay.twins);
  if (!replay.obstacle.empty()) {
    note_obstacle(call, replay.obstacle);
  } else if (!replay.is_exact && !call.trips.empty() && !call.gives_non_finite() && call.taken.empty() &&
             Recorder::instance().birth_count() == held.older_births) {
    note_obstacle(call, "other random numbers left it finite");
  }
  const Outcome outcome = give_origins(call, replay);
  if (std::ranges::any_of(replay.twins, is_decided_by_nan)) cache_.note_hidden_nan();

  // A probe may have met no more than a mask that the call was given.
  const bool trips_on_given_masks =
      !call.trips.empty() && !call.taken.empty() && Recorder::instance().birth_count() == held.older_births &&
      std::ranges::all_of(call.trips, [](const auto& trip) { return trip.kind == kNegInf; });
  const bool has_only_masks = call.takes_only_masks() && are_masks(origins_in(call.outputs));
  ReplayCache::Outcome kept{.is_plain = has_only_masks && (trips_on_given_masks ||
                                                           (call.gives_non_finite() && call.trips.empty()))};
  for (const Operand& output : call.outputs) {
    kept.origins.push_back(origins_by_class(output));
    const bool is_decided = is_decided_by_nan(output) && !output.health.has_non_finite();
    kept.decided.push_back(is_decided ? copy_decision(tracked(output)) : nullptr);
  }
  cache_.remember(signature, std::move(kept));
  return outcome;
}

void CompiledProgram::failed(Replayer& replayer) {
  if (++failures_ <= threshold::kMaxReplayedFailures) replayer.run({});
}

void follow_as_one_op(CompiledCall& call) { give_origins(call, {.is_exact = false}); }

}  // namespace whynan
