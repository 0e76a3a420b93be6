#include "whynan/record/sentinel/sentinel.h"

#include <pthread.h>

#include <cstdlib>
#include <map>

#include "whynan/ops/probe_planner.h"
#include "whynan/record/operand_list.h"
#include "whynan/record/sentinel/device_checks.h"

namespace whynan {
namespace {

// A program may never end a step, or evaluate for hours within one.
constexpr int64_t kMaxWatchedOps = 20'000;
constexpr int64_t kMaxPatience = 1024;
// While alarms keep coming, a device is watched with no wait, on weaker evidence.
constexpr int64_t kMaxPatienceToCopy = 2;
constexpr double kGrowthToSample = 4;
// An optimizer squares its gradients, so a magnitude is near the limit when its square is, within this
// factor.
constexpr double kHeadroom = 1e6;
constexpr double kLargeInFloat16 = 256;  // its square overflows
constexpr int64_t kLeastSharedElements = 1 << 15;

bool is_news(const Storage& storage, const Health& health) {
  const auto lacks = [&](ValueClass kind) { return !storage.taint || !storage.taint->origin_of(kind); };
  return (health.has_nan && lacks(kNan)) || (health.has_pos_inf && lacks(kPosInf)) ||
         (health.has_neg_inf && lacks(kNegInf));
}

bool is_news(const Operand& tensor, const Health& health) {
  bool answer = false;
  Recorder::instance().with_storage(tensor,
                                    [&](const Storage& storage) { answer = is_news(storage, health); });
  return answer;
}

WhynanTreatment treatment_of(const Op& named) {
  using namespace op_flag;
  const OpTraits& op = named.traits;
  if (op.asserts_on_gpu) return kWhynanEscapes;  // no flag can be read after that
  if (op.divides_by_norm) return kWhynanDividesByNorm;
  if (op.is(kAllocates)) return kWhynanAllocates;
  if (op.is(kIntroduces)) return kWhynanIntroduces;
  switch (hazard_of(op)) {
    case Hazard::kEscape:
      return kWhynanEscapes;
    case Hazard::kDecision:
      return op.is(kCasts) ? kWhynanCasts : kWhynanJudgesNan;
    case Hazard::kTest:
    case Hazard::kComparison:
      return kWhynanJudgesNan;
    case Hazard::kSaturation:
      return kWhynanClamps;
    case Hazard::kWrongZero:
      return op.divisor == 0 ? kWhynanDividesByFirst : kWhynanDividesByLast;
    default:
      return kWhynanPlain;
  }
}

bool account_for(Storage& storage, const Health& health, bool was_replayed) {
  if (!is_news(storage, health)) return true;
  // Memory that no op has written holds other values each time, and may be about to be filled.
  if (!storage.scanned && storage.arrival_kind == BirthKind::kUninitialised) return true;
  // The next sink's alarm has no tape, and must not undo what the replay showed.
  if (!storage.scanned && storage.arrival_kind == BirthKind::kUnrepeated) return false;
  storage.scanned = false;
  // What a collective brought, or what came from outside, gets its origin when it is read.
  if (!storage.receipts.empty()) return true;
  storage.arrival_kind = was_replayed ? BirthKind::kUnrepeated : BirthKind::kUnchecked;
  if (!was_replayed) storage.arrival = {};
  return false;
}

bool account_for(const Operand& tensor, bool was_replayed) {
  Recorder& recorder = Recorder::instance();
  const StreamOf stream_of = tensor.is_on_device() ? recorder.stream_of() : nullptr;
  const Health health =
      check(tensor.view, {.stream = current_stream(stream_of, tensor.view.device_index).handle});
  bool has_origins = false;
  recorder.with_storage(tensor,
                        [&](Storage& storage) { has_origins = account_for(storage, health, was_replayed); });
  return has_origins;
}

// The rest of the step is then watched, which is the safe side.
template <class Work>
bool or_false(Work work) noexcept {
  try {
    return work();
  } catch (const std::exception&) {
    whynan_api()->unwatched("sinks that whynan failed to check; please report this", true);
    return false;
  }
}

// For work on a GPU, which may lack a driver or have failed.
template <class Work>
void or_unchecked(Work work) noexcept {
  try {
    work();
  } catch (const std::exception& error) {
    whynan_api()->unwatched((std::string("tensors on a GPU: ") + error.what()).c_str(), true);
  }
}

}  // namespace

Sentinel& Sentinel::instance() {
  static auto* const sentinel = [] {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
    return new Sentinel;
  }();
  return *sentinel;
}

// The first steps are watched, and then one in a period. Only one in 1,024 is summarised, which costs more.
bool Sentinel::is_sampled(int64_t step) const {
  // On a device such a step waits for each op. Step 0 is left out there, since a program may never end it.
  const int64_t period = state_.only_devices ? 256 : 64;
  return (step == 0 && !state_.only_devices) || step % period == 2 || step % 1024 == 1;
}

void Sentinel::start(bool on, bool only_devices) {
  Recorder::instance().copy_operands(false);
  const int64_t sinks = Recorder::instance().sink_count();
  const std::lock_guard lock(mutex_);
  // Tests turn the samples off, or a short program would never reach the tape.
  state_ = {.samples = !on || std::getenv("WHYNAN_NO_SAMPLES") == nullptr,
            .only_devices = only_devices,
            .sinks = sinks};
  has_skipped_checks_ = false;
}

void Sentinel::Finding::add(WhynanLook look, const Operand& tensor, const Health& health) {
  if (health.has_non_finite() && !is_bad) {
    const bool is_state =
        look == kWhynanNewInState || look == kWhynanInWeights || look == kWhynanInOptimizerState;
    is_bad = is_state ? is_news(tensor, health) : health.has_nan || look != kWhynanNanAlone;
  }
  const double limit = info(tensor.view.dtype).largest;
  const bool is_narrow = limit < info(DType::kBFloat16).largest;
  Gauge& found = gauge ? *gauge : gauge.emplace();
  found.sampled = std::max(found.sampled, health.largest);
  found.is_narrow |= is_narrow;
  found.is_near_limit |= !is_narrow && health.largest * health.largest * kHeadroom > limit;
}

bool Sentinel::conclude(WhynanLook look, const Finding& finding) {
  if (finding.is_bad) return false;
  if (look == kWhynanInGradients && finding.gauge) note(state_.gradients, *finding.gauge);
  if (look == kWhynanInWeights && finding.gauge) note(state_.weights, *finding.gauge);
  return true;
}

bool Sentinel::are_sound(WhynanLook look, std::span<const Operand> tensors) {
  Finding finding;
  for (const Operand& tensor : tensors) {
    const bool is_large = parallel_for != nullptr && tensor.elements() >= kLeastSharedElements;
    finding.add(look, tensor, check(tensor.view, {is_large ? pool_threads() : 1, parallel_for}));
    if (finding.is_bad) break;
  }
  return conclude(look, finding);
}

struct Sentinel::GpuChecks {
  uint32_t finish() {
    or_unchecked([&] { checks.finish(); });
    uint32_t failed = 0;
    for (const auto& [look, finding] : std::exchange(findings, {}))
      failed |= instance().conclude(look, finding) ? 0 : 1U << look;
    return failed;
  }

  std::map<WhynanLook, Finding> findings;
  DeviceChecks checks{
      device::cuda_backend(), Recorder::instance().stream_of(),
      [this](WhynanLook look, const Operand& tensor) { findings[look].add(look, tensor, tensor.health); }};
};

void Sentinel::note(Gauge& gauge, const Gauge& found) {
  const int64_t step = Recorder::instance().step();
  const std::lock_guard lock(mutex_);
  const bool has_grown = gauge.sampled > 0 && found.sampled > kGrowthToSample * gauge.sampled;
  if (has_grown && state_.samples) state_.watch_until = std::max(state_.watch_until, step + 2);
  // Clipping and the update come next, and may overflow.
  const bool is_large_for_float16 = found.is_narrow && found.sampled > kLargeInFloat16;
  if (found.is_near_limit || is_large_for_float16 || has_grown)
    Recorder::instance().copy_operands(state_.patience <= kMaxPatienceToCopy);
  const bool starts_anew = has_grown || gauge.sampled == 0 || is_sampled(step - 1);
  gauge = {starts_anew ? found.sampled : gauge.sampled, found.is_near_limit, found.is_narrow};
}

bool Sentinel::may_skip_checks(int64_t watched_ops) {
  Recorder& recorder = Recorder::instance();
  if (recorder.weights_are_ruined()) return recorder.copy_operands(false), false;
  const int64_t step = recorder.step();
  const std::lock_guard lock(mutex_);
  // Whether harm is a fault often depends on what the next steps do.
  if (std::exchange(state_.sinks, recorder.sink_count()) != state_.sinks)
    state_.watch_until = std::max(state_.watch_until, step + 1);
  const bool is_due = step < std::max(state_.watch_until, recorder.wants_steps_until()) ||
                      (state_.samples && is_sampled(step)) || state_.gradients.is_near_limit ||
                      state_.weights.is_near_limit;
  const bool watches = is_due && watched_ops < kMaxWatchedOps * state_.patience;
  recorder.copy_operands(watches && state_.patience <= kMaxPatienceToCopy);
  if (watches) return false;
  return has_skipped_checks_ = true;
}

bool Sentinel::may_hide_update() {
  if (Recorder::instance().suspects_state() || !may_skip_checks(0)) return false;
  const int64_t step = Recorder::instance().step();
  const std::lock_guard lock(mutex_);
  // The first update makes the optimizer's state, or reads what was loaded.
  if (step == 0 && state_.only_devices) return Recorder::instance().copy_operands(true), false;
  // In float16 an optimizer's own epsilon and squares leave the range.
  return !state_.gradients.is_narrow && !state_.weights.is_narrow;
}

// A program that raises harmless alarms in every step pays for few replays, and else as at the level `ops`.
void Sentinel::alarmed() {
  const int64_t step = Recorder::instance().step();
  const std::lock_guard lock(mutex_);
  const bool is_repeat = state_.last_alarm >= 0 && step <= state_.last_alarm + 2 * state_.patience + 2;
  state_.patience = is_repeat ? std::min(2 * state_.patience, kMaxPatience) : 1;
  state_.last_alarm = step;
  state_.watch_until = std::max(state_.watch_until, step + state_.patience);
  Recorder::instance().copy_operands(state_.patience <= kMaxPatienceToCopy);
}

void Sentinel::skipped_checks(int64_t ops) {
  std::unique_lock lock(mutex_);
  const bool has_probes = state_.only_devices;
  lock.unlock();
  Recorder::instance().count_ops(has_probes ? ops : 1);
  if (!has_probes) whynan_api()->unwatched("passes of which --level sentinel checked only the sinks", false);
}

const WhynanSentinelApi* Sentinel::api() {
  static constexpr WhynanSentinelApi kApi{
      .start = [](bool on, bool only_devices) { instance().start(on, only_devices); },
      .treatment = [](const void* op) { return treatment_of(*static_cast<const Op*>(op)); },
      .updates_in_place =
          [](const void* op) {
            return !static_cast<const Op*>(op)->traits.is(op_flag::kMoves | op_flag::kOverwrites);
          },
      .are_sound =
          [](WhynanLook look, const WhynanOperand* tensors, size_t count) {
            thread_local OperandList operands;
            return or_false([&] { return instance().are_sound(look, operands.assign({tensors, count})); });
          },
      .new_checks =
          [] {
            void* checks = nullptr;
            or_unchecked([&] { checks = new GpuChecks; });
            return checks;
          },
      .start_checks =
          [](void* checks, const WhynanOperand* tensors, const WhynanLook* looks, size_t count) {
            thread_local OperandList operands;
            or_unchecked([&] {
              static_cast<GpuChecks*>(checks)->checks.start(operands.assign({tensors, count}), looks);
            });
          },
      .finish_checks = [](void* checks) { return static_cast<GpuChecks*>(checks)->finish(); },
      .is_capturing =
          [](int device) {
            return or_false([&] {
              return device::cuda_backend().is_capturing(
                  current_stream(Recorder::instance().stream_of(), device));
            });
          },
      .may_skip_checks = [](int64_t watched_ops) { return instance().may_skip_checks(watched_ops); },
      .may_hide_update = [] { return instance().may_hide_update(); },
      .skipped_checks = [](int64_t ops) { instance().skipped_checks(ops); },
      .alarmed = [] { instance().alarmed(); },
      .disabled = [] { Recorder::instance().copy_operands(false); },
      .account_for =
          [](const WhynanOperand* tensor, bool was_replayed) {
            return or_false([&] { return account_for(OperandList().assign({tensor, 1})[0], was_replayed); });
          },
      .note_backward =
          [](void* const* weights, size_t weight_count, void* const* gradients, size_t gradient_count) {
            for (void* record : std::span(weights, weight_count)) {
              if (record != nullptr) static_cast<TrackedStorage*>(record)->weight = true;
            }
            for (void* record : std::span(gradients, gradient_count)) {
              if (record != nullptr) static_cast<TrackedStorage*>(record)->from_gradient = true;
            }
            Recorder::instance().with_training([](TrainingTracker& training) { training.gradient_taken(); });
          },
      .note_finite =
          [](void* record, bool is_whole) {
            or_false([&] {
              return Recorder::instance().note_finite(*static_cast<TrackedStorage*>(record), is_whole), true;
            });
          },
      .recall =
          [](const WhynanCall* call) {
            or_false([&] { return Recorder::instance().recall({*call}), true; });
          },
  };
  return &kApi;
}

}  // namespace whynan
