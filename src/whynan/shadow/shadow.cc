#include "whynan/shadow/shadow.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "whynan/base/thresholds.h"
#include "whynan/record/settings.h"
#include "whynan/shadow/advice.h"
#include "whynan/shadow/investigation.h"

namespace whynan::shadow {
namespace {

using namespace op_flag;

// A sink ends no pass if it takes fewer ops and less work.
constexpr size_t kLeastOpsOfPass = 16;
constexpr int64_t kLeastWorkOfPass = 64;
// In one sample of the default level, and in a whole run at any.
constexpr int kMaxInvestigations = 8;
constexpr size_t kMaxBlamedLines = 10;
// What was no finding is looked into again once it has been suspect this many times as often.
constexpr int64_t kSuspicionsBackOff = 4;
constexpr int64_t kLargeTensorBytes = 1 << 16;
// To follow updates takes copies and shadows of the weights and of the optimizer's state.
constexpr int64_t kCopiesForUpdate = 12;
// A tensor is small if the history has room for this many.
constexpr int64_t kSmallTensors = 64;

bool is_float(const Value* value) { return is_followed(value->dtype); }

bool is_index(const Value& value) { return value.dtype == DType::kInt64 || value.dtype == DType::kInt32; }

bool reads_inexact(const Node& node) {
  return std::ranges::any_of(node.inputs, [](const Value* input) { return !input->node->is_exact; });
}

bool gives_outcomes(const Node& node) {
  const OpTraits& traits = *node.traits;
  return traits.gives_integers || traits.is(kCompares) || (traits.is(kCasts) && is_index(node.outputs[0]));
}

// What a layer gives is noisy enough to change some outcomes in any healthy run.
bool can_judge_outcomes(const Node& node) {
  return reads_inexact(node) && !node.follows_layer && !node.follows_gradient && node.outputs.size() == 1 &&
         node.outputs[0].elements >= threshold::kLeastOutcomes;
}

// Whether its shadow could be other than its real results. What a decision gives is taken as it is.
bool could_differ(const Node& node) {
  if (node.traits->is(kDecides) && !node.traits->is(kMoves)) return false;
  return std::ranges::any_of(node.outputs, [&](const Value& output) {
    return is_float(&output) && (output.dtype != DType::kFloat64 || reads_inexact(node));
  });
}

// Of a factorisation, only the eigenvalues or the singular values are the same in any precision.
bool is_basis(const Value& output) {
  const Node& node = *output.node;
  return node.traits->picks_basis &&
         (output.elements >= node.inputs[0]->elements ||
          output.elements > std::ranges::min(node.outputs, {}, &Value::elements).elements);
}

// The program compares a value with its own cast, or subtracts the two, as a straight-through estimator,
// error feedback or stochastic rounding does. It knows of that rounding, and makes up for it in ways that no
// shadow can follow.
void mark_measured_casts(Value* rounded, const Value* source) {
  constexpr int kMaxCasts = 3;
  std::vector<Node*> casts;
  while (rounded != source && casts.size() < kMaxCasts && rounded->node->inputs.size() == 1 &&
         rounded->node->traits->is(kCasts | kMoves)) {
    casts.push_back(rounded->node);
    rounded = rounded->node->inputs[0];
  }
  if (rounded != source) return;
  for (Node* cast : casts) cast->is_deliberate = is_coarse(cast->outputs[0].dtype);
}

}  // namespace

Shadow::Shadow(Log& log, bool is_unlimited, DType advised)
    : log_(log),
      advised_(advised),
      budget_(is_unlimited || advised != DType::kUnknown),
      lines_([&log](uint32_t site) { return log.stack_of(site); }) {}

bool Shadow::can_follow(const OpTraits& traits) {
  return !traits.is(kAllocates | kIntroduces | kExchanges | kTests | kEscapes) && !traits.is_opaque;
}

bool Shadow::follows_write(DType dtype, int64_t elements, std::span<Value* const> inputs) const {
  if (!is_followed(dtype)) return false;
  if (!is_updating_ || follows_updates_ || elements == 1) return true;
  const bool is_small =
      elements * info(dtype).size * kCopiesForUpdate < budget_.history_bytes() / kSmallTensors;
  return is_small && (is_coarse(dtype) || std::ranges::any_of(inputs, [](const Value* input) {
                        return input->node->follows_coarse_state;
                      }));
}

bool Shadow::has_room_for_copy(int64_t bytes) {
  uncounted_bytes_ += bytes;
  if (graph_.history_bytes() + uncounted_bytes_ <= budget_.history_bytes()) return true;
  graph_.count_leaves();
  uncounted_bytes_ = bytes;
  must_restart_ = must_restart_ || graph_.history_bytes() + bytes > budget_.history_bytes();
  return !must_restart_;
}

bool Shadow::wants_replay(int64_t ops, int64_t input_bytes) {
  // Python starts the replay, and calls each op.
  constexpr int64_t kWorkToStart = 256;
  constexpr int64_t kWorkPerOp = 4;
  // A backward pass takes the gradients and the activations too.
  constexpr int64_t kCopies = 4;
  budget_.note_work(kWorkToStart + kWorkPerOp * ops);
  if (kCopies * input_bytes > budget_.bytes()) budget_.look_at_memory(graph_.history_bytes());
  if (kCopies * input_bytes <= budget_.bytes()) return true;
  budget_.note_pass();
  return false;
}

Value* Shadow::add_leaf(TensorPtr tensor, DType dtype, int64_t elements) {
  // It may be a batch that no op has made.
  uncounted_bytes_ += elements * info(dtype).size;
  return graph_.add_leaf(std::move(tensor), dtype, elements);
}

void Shadow::release(Value* value) {
  if (value->node->chain >= threshold::kAccumulatorOps) accumulators_.erase(value);
  graph_.release(value);
}

Node Shadow::node_for(Call& call) const {
  const OpTraits& traits = *call.traits;
  Node node{.operation = std::move(call.operation),
            .inputs = std::move(call.inputs),
            .outputs = std::move(call.outputs),
            .traits = &traits,
            .site = call.site,
            .read_elements = call.read_elements,
            .is_backward = call.is_backward,
            .is_deliberate = traits.depends_on_type,
            .follows_layer = traits.is(kContracts)};
  node.follows_coarse = is_coarse(node.outputs[0].dtype);
  const DTypeInfo& type = info(node.outputs[0].dtype);
  bool reads_floats = false;
  for (const Value* input : node.inputs) {
    const Node& from = *input->node;
    node.follows_gradient |= from.follows_gradient;
    node.follows_update |= from.follows_update;
    node.follows_layer |= from.follows_layer;
    node.follows_coarse |= from.follows_coarse;
    node.follows_coarse_state |= from.follows_coarse_state;
    if (!is_float(input)) continue;
    reads_floats = true;
    const bool widens =
        traits.is(kCasts) && (input->dtype == node.outputs[0].dtype || info(input->dtype).size < type.size);
    node.is_exact = node.is_exact && from.is_exact && (traits.is(kMoves) || widens);
    if (traits.is(kElementwise)) node.chain = std::max(node.chain, from.chain + 1);
  }
  // A derivative that moves elements may add them up as well.
  node.is_exact = node.is_exact && reads_floats && !call.is_backward;
  node.reads_weights = node.follows_gradient && !call.is_backward &&
                       (call.is_differentiable || traits.is(kContracts | kLooksUp));
  node.follows_update |= node.reads_weights;
  node.follows_gradient = call.is_backward || (node.follows_gradient && !node.reads_weights);
  const bool is_state =
      is_coarse(node.outputs[0].dtype) && !node.is_exact && (node.is_update() || !node.follows_layer);
  const bool is_in_pass = call.is_backward || call.is_differentiable || traits.is(kContracts | kLooksUp);
  node.follows_coarse_state = (node.follows_coarse_state || is_state) && !is_in_pass;
  return node;
}

// Whether the op adds a gradient to state, all in 32 bits or more. That loses no digits, and to follow it
// would only bring the noise of every earlier pass into the next.
bool Shadow::ends_feedback(const Node& node) const {
  const Value& output = node.outputs[0];
  if (!node.is_update() || follows_updates_ || !node.traits->is(kElementwise) || node.follows_coarse_state)
    return false;
  return std::ranges::any_of(node.inputs, [&](const Value* input) {
    return !input->node->follows_gradient && input->dtype == output.dtype &&
           input->elements == output.elements;
  });
}

Shadow::Next Shadow::follow(Call call, std::span<Value*> outputs) {
  std::ranges::fill(outputs, nullptr);
  budget_.note_op();
  if (call.outputs.empty()) return Next::kNothing;
  const OpTraits& traits = *call.traits;
  if (!call.is_backward && (call.is_differentiable || traits.is(kContracts | kLooksUp))) is_updating_ = false;
  Node node = node_for(call);
  for (const Value& output : node.outputs) {
    uncounted_bytes_ += output.bytes();
    // The heap has no trouble with small tensors.
    if (output.bytes() >= kLargeTensorBytes) budget_.note_allocation(output.bytes());
  }
  if ((traits.subtracts || traits.is(kCompares)) && node.inputs.size() == 2) {
    mark_measured_casts(node.inputs[0], node.inputs[1]);
    mark_measured_casts(node.inputs[1], node.inputs[0]);
  }

  if (gives_outcomes(node)) {
    if (!can_judge_outcomes(node)) return Next::kNothing;
    node.is_exact = false;
    outputs[0] = graph_.add(std::move(node))->outputs.data();
    return Next::kJudgeOutcome;
  }
  const bool ranks = traits.is(kDecides) && std::ranges::any_of(node.inputs, is_float) &&
                     std::ranges::any_of(node.outputs, is_index);
  const Next next = ranks ? Next::kJudgeRanking : Next::kNothing;
  if (!could_differ(node) || ends_feedback(node)) return next;

  Node& added = *graph_.add(std::move(node));
  const bool is_accumulator = added.chain >= threshold::kAccumulatorOps && !added.follows_gradient;
  for (size_t index = 0; index < outputs.size(); ++index) outputs[index] = &added.outputs[index];
  for (Value*& output : outputs) {
    if (!is_float(output) || is_basis(*output)) graph_.release(std::exchange(output, nullptr));
  }
  if (is_accumulator && outputs[0] != nullptr && is_coarse(outputs[0]->dtype))
    accumulators_.insert(outputs[0]);
  return next;
}

Value* Shadow::follow_move(std::unique_ptr<Operation> operation, Value* input, int64_t elements) {
  static constexpr OpTraits kMove{kMoves};
  Call call{std::move(operation),
            &kMove,
            input->node->site,
            input->node->is_backward,
            false,
            {input},
            {{.dtype = input->dtype, .elements = elements}},
            elements};
  return graph_.add(node_for(call))->outputs.data();
}

void Shadow::note_number(const Value& value, double number) {
  if (!std::isfinite(number)) return;
  double& peak = peaks_[value.node->site];
  peak = std::max(peak, std::abs(number));
}

// For the wide values of a replay. An investigation holds the program's own beside them.
int64_t Shadow::room_for(const Slice& slice) {
  const auto room = [&] {
    return (budget_.bytes() - graph_.history_bytes() - graph_.cached_bytes()) / 3 * 2;
  };
  if (slice.peak_bytes() > threshold::kShadowBytes / 64 || slice.peak_bytes() > room()) {
    graph_.count_leaves();
    budget_.look_at_memory(graph_.history_bytes() + graph_.cached_bytes());
  }
  return room();
}

bool Shadow::evaluate(const Slice& slice, size_t count,
                      const std::function<void(size_t, const Tensor&)>& use) {
  const int64_t room = room_for(slice);
  if (slice.peak_bytes() > room) return false;
  budget_.note_work(slice.work());
  if (slice.peak_bytes() >= kLargeTensorBytes) budget_.note_allocation(slice.peak_bytes());
  Replay replay(slice, room);
  int64_t new_ops = 0;
  for (const Slice::Step& step : slice.steps()) {
    Node& node = *step.node;
    // It would fail again at every later sink.
    if (!replay.run(step, widened(node, Precision::kWider))) return must_restart_ = true, false;
    new_ops += node.is_evaluated ? 0 : 1;
    graph_.note_evaluated(node);
    size_t slot = step.first_output;
    for (Value& output : node.outputs) {
      if (graph_.cached_bytes() + output.wide_bytes() <= budget_.history_bytes() / 4)
        graph_.cache(output, replay.at(slot));
      ++slot;
    }
    replay.finish(step);
  }
  log_.count_ops(new_ops);
  for (size_t index = 0; index < count; ++index) use(index, *replay.at(slice.target_slot(index)));
  return true;
}

// Also gives the target its floor.
bool Shadow::is_worth_blaming(Target& target, const HostValues& shadow) {
  const std::optional<Difference> found = compare(target.real, shadow, target.part);
  if (!found) return false;
  if (target.sink != RoundingSink::kResult && target.sink != RoundingSink::kLoss)
    return target.is_spoilt(*found);
  const Value& value = *target.value;
  const Node& node = *value.node;
  if (target.sink == RoundingSink::kLoss) peak_loss_ = std::max(peak_loss_, found->size);
  note_number(value, found->size);
  target.floor = threshold::kLeastShareOfPeak * peaks_[node.site];
  if (!target.is_spoilt(*found)) return false;
  const bool has_converged = node.follows_layer && !node.follows_gradient &&
                             found->reference_size < found->size &&
                             found->size < threshold::kConvergedShare * peak_loss_;
  if (has_converged) return false;
  // One element or two may be near 0 by chance.
  if (const auto whole = found->count <= 2 ? compare(shadow, shadow, Part::whole(value)) : std::nullopt)
    target.floor = std::max(target.floor, threshold::kLeastShareOfPeak * whole->size);
  return target.is_spoilt(*found);
}

void Shadow::judge(Target target, const Tensor& real) {
  if (!is_inexact(*target.value)) return;
  const Slice slice({&target.value, 1}, Slice::kFromCachedShadows);
  bool is_suspect = false;
  const auto check = [&](size_t, const Tensor& shadow) {
    target.real = real.read();
    is_suspect = is_worth_blaming(target, shadow.read());
  };
  const bool is_evaluated = evaluate(slice, 1, check);
  const int64_t work_to_read = target.value->elements / threshold::kElementsPerShadowOp;
  budget_.note_op();
  budget_.note_work(work_to_read);
  // A loader converts weights and compares them, which must not use up the first sample.
  const auto computes = [](const Slice::Step& step) { return !step.node->traits->is(kCasts | kMoves); };
  const bool ends_pass =
      (slice.steps().size() >= kLeastOpsOfPass || slice.work() + work_to_read >= kLeastWorkOfPass) &&
      std::ranges::any_of(slice.steps(), computes);
  if (ends_pass && target.sink != RoundingSink::kLoss) budget_.note_pass();
  if (!is_evaluated) return judge_part_that_fits(slice, target.site);
  const bool is_shown = budget_.is_unlimited() && target.value->node->follows_layer;
  if (is_shown && target.sink != RoundingSink::kOutcome && !std::exchange(has_advised_, true)) advise(target);
  if (is_suspect || (is_shown && !has_profile_)) investigate(std::move(target), is_suspect);
}

// Unasked, only where that costs no more than a sample of the default level.
void Shadow::advise(const Target& target) {
  Advice advice(target, lines_, budget_.bytes() / 2);
  const bool is_cheap = advice.work() * std::ssize(kNarrowerTypes) <= threshold::kFirstShadowWork;
  for (const DType type : kNarrowerTypes) {
    if (type != advised_ && !is_cheap) continue;
    if (const std::optional<RoundingProfile> profile = advice.rank_modules(type)) log_.add(*profile);
  }
}

// Takes the largest value that the first step with no room reads. In a model that is its activations.
void Shadow::judge_part_that_fits(const Slice& slice, uint32_t sink_site) {
  const int64_t room = room_for(slice);
  const auto first =
      std::ranges::find_if(slice.steps(), [&](const Slice::Step& step) { return step.live_bytes > room; });
  if (first == slice.steps().end() || first->node->is_backward) return;
  Value* largest = nullptr;
  for (Value* input : first->node->inputs) {
    if (is_inexact(*input) && (largest == nullptr || input->elements > largest->elements)) largest = input;
  }
  if (largest == nullptr || largest->node->is_evaluated) return;
  const Slice part({&largest, 1}, Slice::kFromCachedShadows);
  if (evaluate(part, 0, {}))
    investigate({RoundingSink::kInnerValue, sink_site, largest, Part::whole(*largest)}, true);
}

void Shadow::judge_gradients(std::span<Value* const> gradients, std::span<const TensorPtr> real) {
  int64_t bytes = 0;
  bool is_any_coarse = false;
  bool follows_update = false;
  for (const Value* gradient : gradients) {
    bytes += gradient->bytes();
    is_any_coarse |= is_coarse(gradient->dtype);
    follows_update |= gradient->node->follows_update;
  }
  is_updating_ = true;
  const bool are_few = bytes * kCopiesForUpdate < budget_.history_bytes();
  follows_updates_ = is_any_coarse && are_few;
  // The update would have to copy every weight that the graph refers to.
  must_restart_ = must_restart_ || bytes > budget_.history_bytes() / 4;

  // At weights that have drifted from the real ones, the true gradients are others.
  std::vector<Difference> found(gradients.size());
  const auto measure = [&](size_t index, const Tensor& shadow) {
    found[index] =
        compare(real[index]->read(), shadow.read(), Part::whole(*gradients[index])).value_or(Difference{});
  };
  const bool is_evaluated =
      !follows_update && evaluate(Slice(gradients, Slice::kFromCachedShadows), gradients.size(), measure);
  budget_.note_pass();
  if (!is_evaluated) return;

  double squares = 0;
  for (const Difference& one : found)
    squares += one.reference_size * one.reference_size * static_cast<double>(one.count);
  peak_gradient_ = std::max(peak_gradient_, std::sqrt(squares));
  const double least_norm = std::max(threshold::kLeastGradientShare * std::sqrt(squares),
                                     threshold::kLeastShareOfPeak * peak_gradient_);
  std::optional<Target> worst;
  size_t worst_index = 0;
  for (size_t index = 0; index < gradients.size(); ++index) {
    Value& gradient = *gradients[index];
    const Target target{RoundingSink::kGradient,
                        gradient.node->site,
                        &gradient,
                        Part::whole(gradient),
                        {},
                        least_norm / std::sqrt(std::max<double>(static_cast<double>(found[index].count), 1))};
    if (!target.is_spoilt(found[index])) continue;
    if (worst && target.error_in(found[index]) <= worst->error_in(found[worst_index])) continue;
    worst = target;
    worst_index = index;
  }
  if (!worst) return;
  worst->real = real[worst_index]->read();
  investigate(std::move(*worst), true);
}

// The program may read them only long after the graph has ended.
void Shadow::judge_accumulators() {
  constexpr size_t kMaxJudged = 4;
  std::vector<Value*> longest(accumulators_.begin(), accumulators_.end());
  std::ranges::sort(longest, std::greater(),
                    [](const Value* value) { return std::pair(value->node->chain, value->node->order); });
  longest.resize(std::min(longest.size(), kMaxJudged));
  // An adapter's garbage collector may release one while an op runs.
  for (Value* value : longest) graph_.hold(value);
  for (Value* value : longest) {
    investigate({RoundingSink::kAccumulator, value->node->site, value, Part::whole(*value)}, true);
    release(value);
  }
}

void Shadow::investigate(Target target, bool blames) {
  Suspicions& suspicions = suspicions_[{target.site, target.value->node->site}];
  if (blames) {
    const bool is_spent = !budget_.is_unlimited() && investigations_ >= kMaxInvestigations;
    if (++suspicions.count < suspicions.next || is_spent || blamed_.size() >= kMaxBlamedLines) return;
    suspicions.next = kSuspicionsBackOff * suspicions.count;
    ++investigations_;
  }
  Slice history({&target.value, 1}, Slice::kFromLeaves);
  const int64_t room = room_for(history);
  const RoundingSink sink = target.sink;
  Investigation investigation(std::move(target), std::move(history), lines_, room);
  const bool is_measured = investigation.measure();
  const std::optional<Rounding> rounding = is_measured && blames ? investigation.blame() : std::nullopt;
  budget_.note_work(investigation.work());
  // A line that has spoilt an inner value is told of again once it spoils a result.
  const bool is_news = rounding && !blamed_.contains(lines_.line_of(rounding->site));
  if (rounding) suspicions.next = INT64_MAX;
  if (is_news && sink == RoundingSink::kResult) blamed_.insert(lines_.line_of(rounding->site));
  if (is_news) log_.add(*rounding);
  if (is_measured && (is_news || !blames)) log_.add(investigation.profile());
  has_profile_ = has_profile_ || is_news || !blames;
}

int64_t Shadow::ops_to_rest() {
  // The leaves that the program has let go of cost memory once it makes other tensors in their place.
  if (uncounted_bytes_ > budget_.history_bytes() / 8) {
    uncounted_bytes_ = 0;
    graph_.count_leaves();
  }
  const bool is_over = budget_.is_sample_over();
  if (!is_over && !must_restart_ && graph_.history_bytes() <= budget_.history_bytes()) return 0;
  judge_accumulators();
  must_restart_ = false;
  recount();
  if (!is_over) return 1;
  investigations_ = 0;
  is_updating_ = false;
  return 1 + budget_.end_sample();
}

}  // namespace whynan::shadow
