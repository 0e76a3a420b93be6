#include "whynan/record/values.h"

#include <pthread.h>

#include <cstring>

#include "whynan/lineage/elements.h"
#include "whynan/record/op_listener.h"

namespace whynan {
namespace {

// It was found finite there, and comes with no data.
bool is_on_device(const Value& value) { return value.view.data == nullptr && value.bytes() > 0; }

// Outside any lock, since the scans take most of the time.
std::span<const Health> check_all(std::span<const Value> values) {
  thread_local std::vector<Health> healths;
  healths.resize(values.size());
  std::ranges::transform(values, healths.begin(), [](const Value& value) -> Health {
    if (is_on_device(value))
      return {.known = Health::kCount | Health::kFlags, .count = element_count(value.view.shape)};
    return check_if_inexact(value.view);
  });
  return healths;
}

bool any_non_finite(std::span<const Health> healths) {
  return std::any_of(healths.begin(), healths.end(), std::mem_fn(&Health::has_non_finite));
}

std::span<Operand> as_operands(std::span<const Value> values, bool differentiable,
                               std::vector<Operand>& room) {
  if (room.size() < values.size()) room.resize(values.size());
  for (size_t index = 0; index < values.size(); ++index) {
    Operand& operand = room[index];
    operand.view = values[index].view;
    operand.storage = values[index].storage.get();
    operand.storage_bytes = values[index].bytes();
    operand.differentiable = differentiable;
    operand.unread = is_on_device(values[index]);
  }
  return std::span(room).first(values.size());
}

}  // namespace

Values& Values::instance() {
  static auto* const values = new Values;  // never destroyed, as the recorder
  return *values;
}

Values::Values() {
  Recorder::instance();  // whose lock is then taken after this one
  const auto unlock = [] { instance().mutex_.unlock(); };
  pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
}

template <class Work>
void Values::locked(Work work) noexcept try {
  const std::lock_guard lock(mutex_);
  work();
} catch (const std::exception&) {
  whynan_api()->unwatched("ops that whynan failed to follow; please report this", true);
}

void Values::keep(const Value& value) {
  table_.keep(value);
  holds_origins_ = table_.holds_origins();
}

void Values::look_up(Value& value, bool thoroughly) {
  if (value.is_literal) return;
  if (!value.storage) value.storage = table_.find(value);
  if (!thoroughly || value.has_origins() || !check_if_inexact(value.view).has_non_finite()) return;
  // All single infinities look alike, and one with no past is most likely a literal, unless it has
  // no home and so is known to be a copy.
  const bool is_telling =
      value.home == nullptr || element_count(value.view.shape) > 1 || std::isnan(load_at(value.view, 0));
  if (auto original = is_telling ? table_.find_original(value) : nullptr) {
    value.storage = std::move(original);
  } else {
    value.storage = table_.fresh(value);
    value.storage->scanned = false;
  }
}

void Values::record(const Place& place, std::span<Value> inputs, std::span<Value> outputs,
                    std::span<const Health> healths, Rerun rerun) {
  using namespace op_flag;
  // A non-finite input that is not known as one matters only if it shows, or if the op could hide it.
  const bool thoroughly =
      any_non_finite(healths) || place.op->traits.is(kDecides | kTests | kReplaces | kEscapes) ||
      (place.op->traits.is(kCasts) && !outputs.empty() && !is_inexact(outputs[0].view.dtype));
  for (Value& input : inputs) look_up(input, thoroughly);
  for (Value& output : outputs) output.storage = table_.fresh(output);
  const WhynanCall raw{.op = place.op,
                       .stack = place.stack,
                       .differentiable = place.differentiable,
                       .rerun = rerun.run,
                       .context = rerun.context};
  const CapturedOp op{raw, as_operands(inputs, place.differentiable, inputs_),
                      as_operands(outputs, place.differentiable, outputs_), &place};
  for (size_t index = 0; index < outputs.size(); ++index) op.outputs[index].health = healths[index];
  const bool holds_origins = Recorder::instance().after(op, nullptr);
  for (const Value& input : inputs) {
    if (holds_origins && thoroughly && input.has_origins()) keep(input);
  }
  for (const Value& output : outputs) {
    output.storage->arrival = {};  // or a later tensor at this address would seem to have entered here
    keep(output);
  }
}

void Values::observe(const Place& place, std::span<Value> inputs, std::span<Value> outputs, Rerun rerun) {
  const std::span<const Health> healths = check_all(outputs);
  with_op_listener(nullptr, place.stack,
                   [&] { locked([&] { record(place, inputs, outputs, healths, rerun); }); });
}

void Values::failed(const Place& place, std::span<Value> inputs) {
  locked([&] {
    for (Value& input : inputs) look_up(input, true);
    const WhynanCall raw{.op = place.op, .stack = place.stack};
    Recorder::instance().failed({raw, as_operands(inputs, false, inputs_), {}, &place});
  });
}

bool Values::passes(const Place& call, std::span<Value> outputs, int64_t ops) {
  const std::span<const Health> healths = check_all(outputs);
  if (any_non_finite(healths)) return false;
  passed(call, outputs, healths);
  if (ops > 1) Recorder::instance().count_ops(ops - 1);
  return true;
}

void Values::passed(const Place& place, std::span<Value> outputs, std::span<const Health> healths) {
  locked([&] { record(place, {}, outputs, healths, {}); });
}

void Values::introduce(uint32_t stack, Value& value) {
  static const Op& input = Recorder::instance().define_op("input", false);
  locked([&] {
    const Health unknown;
    record({.op = &input, .stack = stack}, {}, {&value, 1}, {&unknown, 1}, {});
  });
}

void Values::loop_tested(uint32_t stack, Value& condition) {
  static const Op& end = Recorder::instance().define_op("end_of_loop", false);
  const bool has_ended = condition.view.dtype == DType::kBool && element_count(condition.view.shape) > 0 &&
                         load_at(condition.view, 0) == 0;
  if (!has_ended) return;
  locked([&] {
    look_up(condition, false);
    if (condition.has_origins()) record({.op = &end, .stack = stack}, {&condition, 1}, {}, {}, {});
  });
}

void Values::judge(SinkKind kind, uint32_t stack, const std::string& op, std::span<Value> values,
                   std::span<const std::string> names, bool differentiable) {
  locked([&] {
    for (Value& value : values) look_up(value, true);
    const std::vector<std::string> unnamed(values.size());
    Recorder::instance().judge(kind, stack, op, as_operands(values, differentiable, inputs_),
                               names.empty() ? unnamed : names);
    for (const Value& value : values) keep(value);
  });
}

void Values::identify(Value& value, bool thoroughly) {
  locked([&] { look_up(value, thoroughly); });
}

Values::Origins Values::origins_of(Value& value) {
  Origins origins;
  locked([&] {
    look_up(value, false);
    if (!value.storage || !value.storage->taint) return;
    for (const ValueClass kind : kBadClasses) origins[kind] = value.storage->taint->origin_of(kind);
  });
  return origins;
}

bool Values::adopt(Value& value, const Health& health, const Origins& origins) {
  if (std::any_of(kBadClasses.begin(), kBadClasses.end(),
                  [&](ValueClass kind) { return holds(health, kind) && !origins[kind]; }))
    return false;
  value.storage = table_.fresh(value);
  for (const ValueClass kind : kBadClasses) {
    if (!holds(health, kind)) continue;
    if (!value.storage->taint) value.storage->taint = std::make_unique<Taint>();
    value.storage->taint->adopt(origins[kind]);
  }
  value.storage->recording = 0;
  keep(value);
  return true;
}

bool Values::inherit(Value& value, const Origins& origins) {
  const Health health = check_if_inexact(value.view);
  bool is_explained = false;
  locked([&] { is_explained = adopt(value, health, origins); });
  return is_explained;
}

bool Values::inherit(Value& value, Value& twin) {
  // A replay rounds in its own way, and may give a NaN the other sign.
  const auto classes = [](const Value& of) { return classes_of(of.view, of.view.shape); };
  const bool is_alike =
      twin.storage && value.view.dtype == twin.view.dtype && value.bytes() == twin.bytes() &&
      (value.bytes() == 0 || std::memcmp(value.view.data, twin.view.data, value.bytes()) == 0 ||
       (twin.storage->taint && classes(value) == classes(twin)));
  // What a NaN has decided holds for truth values and indices as a whole, whichever they are.
  const bool is_outcome =
      twin.has_origins() && value.view.dtype == twin.view.dtype && !is_inexact(value.view.dtype);
  if (!is_alike && !is_outcome) return inherit(value, origins_of(twin));
  locked([&] {
    value.storage = twin.storage;
    keep(value);
  });
  return true;
}

void Values::next_step() {
  locked([&] { table_.age(); });
}

void Values::clear() {
  locked([&] {
    table_.clear();
    holds_origins_ = false;
  });
}

}  // namespace whynan
