#include "shadow.h"

#include <pthread.h>

#include <mutex>

#include "shadow_table.h"
#include "tensors.h"
#include "whynan/released_gil.h"

namespace whynan::torch_adapter::shadow {
namespace {

// A tensor of integers up to this size is copied, since it may hold indices. See `must_copy`.
constexpr int64_t kMaxCopiedIndexBytes = 1 << 18;
constexpr size_t kOpsBetweenPrunings = 256;

// Never destroyed: other threads may run ops while the process exits.
struct State {
  std::mutex mutex;
  Table table;
  bool is_on = false;
  bool has_gradients = false;
}& state = *new State;

thread_local bool runs_passes = false;  // it has built a graph for a backward pass

constexpr WhynanShadowRuntime kRuntime{run, read,
                                       [](void* flat) { return static_cast<const Flat*>(flat)->is_shared(); },
                                       [](void* given) {
                                         const std::unique_ptr<Flat> flat(static_cast<Flat*>(given));
                                         if (flat->listed_as != nullptr) state.table.unlist(*flat);
                                       },
                                       [](void* operation) { delete static_cast<Operation*>(operation); }};

// PyGILState_Check says yes to every thread once a second interpreter exists.
bool holds_gil() {
  const PyThreadState* own = PyGILState_GetThisThreadState();
  return own != nullptr && own == _PyThreadState_UncheckedGet();
}

// Runs `work` under the lock, and then does what the shadow asks for.
template <class Work>
void with_shadow(const Work& work) noexcept {
  thread_local bool is_inside = false;
  if (is_inside || !is_following()) return;
  if (!state.mutex.try_lock()) {
    // The thread that has the lock may need the GIL, to free a tensor.
    std::optional<ReleasedGil> released;
    if (holds_gil()) released.emplace();
    state.mutex.lock();
  }
  is_inside = true;
  if (state.is_on && is_following()) {
    const OnlyKernels only_kernels;
    int64_t rest = 1;
    try {
      work();
      rest = core->ops_to_rest();
    } catch (const std::exception&) {  // such as no memory for a copy: the graph starts anew
    }
    if (rest > 0) {
      state.table.clear();
      state.has_gradients = false;
      ops_to_rest = rest - 1;
    }
  }
  is_inside = false;
  state.mutex.unlock();
}

bool is_dense(const at::Tensor& tensor) {
  return is_plain(tensor) && dtype_of(tensor) != 0 && has_memory(*tensor.unsafeGetTensorImpl());
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

// A random op would move the generator. Attention is tagged as one even with no dropout.
bool is_repeatable(const c10::OperatorHandle& op, const Arguments& arguments) {
  if (arguments.plan.is_collective || !op.schema().name().starts_with("aten::")) return false;
  bool is_random = arguments.plan.is_random;
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    const c10::IValue& value = arguments.values[index];
    const std::string& name = op.schema().arguments()[index].name();
    if (name == "dropout_p" || name == "dropout") is_random = !value.isDouble() || value.toDouble() != 0;
    if (name == "filename") return false;  // in a wider type, from_file would lengthen the file
    // Its bytes are laid out for the type that the forward op ran in.
    if (value.isTensor() && (name == "workspace" || name.starts_with("reserve"))) return false;
  }
  return !is_random;
}

void judge(WhynanShadowSink sink, const WhynanCall& place, void* value, const at::Tensor& real) {
  if (value == nullptr || real.is_complex() || real.numel() == 0 || !core->is_inexact(value)) return;
  core->hold(value);
  state.table.prune(1);
  const WhynanOperand part{.shape = real.sizes().data(),
                           .strides = real.strides().data(),
                           .offset = real.storage_offset(),
                           .rank = static_cast<int32_t>(real.dim())};
  core->judge(sink, &place, value, &part, new Flat(whole_storage_of(real)));
  core->release(value);
}

void judge(WhynanShadowSink sink, const void* op, const at::Tensor& real) {
  if (!is_dense(real)) return;
  if (void* value = state.table.computed_value(real))
    judge(sink, {.op = op, .stack = current_stack()}, value, real);
}

void judge_gradients() {
  state.has_gradients = false;
  state.table.prune(1);
  std::vector<void*> values;
  std::vector<void*> flats;
  state.table.take_gradients(values, flats);
  core->judge_gradients(values.data(), flats.data(), values.size());
}

// Makes the Operation for one call, and the list of the values that it reads.
class Encoder {
 public:
  Encoder(const c10::OperatorHandle& op, const Arguments& arguments)
      : op_(op), arguments_(arguments), rule_(core->rule_of(arguments.plan.op)) {}
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  ~Encoder() { std::ranges::for_each(inputs_, core->release); }

  // Whether what the storage held before the op does not matter.
  static bool replaces(const WhynanShadowRule& rule, Role role, const at::Tensor& tensor) {
    return (role == kOut || rule.overwrites) && covers_storage(tensor);
  }

  // False if the op cannot be followed.
  bool encode(Results results) {
    operation_->op = op_;
    operation_->plan = &arguments_.plan;
    operation_->arguments.reserve(arguments_.values.size());
    for (size_t index = 0; index < arguments_.values.size(); ++index) {
      operation_->arguments.push_back(map_tensors(arguments_.values[index], [&](const at::Tensor& tensor) {
        return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : add_operand(index, tensor);
      }));
    }
    operation_->input_count = static_cast<int32_t>(inputs_.size());
    for (size_t index = 0; is_complete_ && index < results.size(); ++index) {
      const c10::AliasInfo* alias = op_.schema().returns()[index].alias_info();
      if ((alias != nullptr && alias->isWrite()) || (index > 0 && arguments_.plan.only_first_result))
        continue;
      for_each_tensor(results[index],
                      [&](const at::Tensor& result, uint32_t place) { add_result(result, index, place); });
    }
    for (const auto& [view, tensor] : written_) add_written(operation_->views[view], tensor);
    return is_complete_ && !outputs_.empty();
  }

  void follow(const WhynanCall& place) {
    c10::SmallVector<WhynanShadowOutput, 4> made;
    for (const at::Tensor& output : outputs_) {
      const Flat flat = whole_storage_of(output);
      made.push_back({dtype_with_type(flat.type), flat.elements});
    }
    const WhynanShadowCall call{place,       operation_.release(), inputs_.data(), inputs_.size(),
                                made.data(), made.size(),          read_elements_};
    const WhynanShadowNext next = core->follow(&call);
    if (next == kWhynanJudgeOutcome) {
      judge(kWhynanOutcome, place, made[0].value, outputs_[0]);
      core->release(std::exchange(made[0].value, nullptr));
    } else if (next == kWhynanJudgeRanking && arguments_.values[0].isTensor()) {
      const at::Tensor& ranked = arguments_.values[0].toTensor();
      judge(kWhynanRanking, place, state.table.computed_value(ranked), ranked);
    }
    for (size_t index = 0; index < made.size(); ++index) {
      const at::Tensor& output = outputs_[index];
      if (made[index].value == nullptr) {
        state.table.forget(output);
        continue;
      }
      state.table.set(output, made[index].value, place.running_node != 0);
      if (output.numel() == 1 && output.is_cpu() && !output.is_complex())
        core->note_number(made[index].value, output.item<double>());
    }
  }

 private:
  at::Tensor add_operand(size_t argument, const at::Tensor& tensor) {
    // A wide operand may be just out of range, and a failed assertion takes the GPU from the program.
    is_complete_ = is_complete_ && is_dense(tensor) && !(rule_.asserts_on_gpu && tensor.is_cuda());
    if (!is_complete_) return tensor;
    const Role role = arguments_.role(argument);
    const bool is_written = (role == kWritten || role == kOut) && !is_statistic(op_, argument);
    read_elements_ += is_written ? whole_storage_of(tensor).elements : tensor.numel();
    if (is_written) written_.emplace_back(operation_->views.size(), tensor);
    if (is_written && replaces(rule_, role, tensor)) {
      operation_->views.emplace_back(tensor, -1);
      operation_->device = tensor.device();
    } else if (is_written) {
      // Its values are gone, unless the table has kept them.
      add_input(tensor, state.table.has(tensor) ? state.table.value_of(tensor) : nullptr);
    } else if (must_copy(argument, tensor)) {
      is_complete_ = core->has_room_for_copy(static_cast<int64_t>(tensor.nbytes()));
      if (!is_complete_) return tensor;
      const at::Tensor copy = tensor.clone();
      add_input(copy, Table::leaf_for(whole_storage_of(copy)));
    } else if (std::cmp_equal(argument, rule_.picking_operand) &&
               state.table.computed_value(tensor) != nullptr) {
      add_input(tensor, Table::leaf_for(whole_storage_of(tensor)));
    } else {
      add_input(tensor, state.table.value_of(tensor));
    }
    return Operation::placeholder();
  }

  // Borrowed memory may change or be unmapped with no op, and an index that has changed may be out of range.
  bool must_copy(size_t argument, const at::Tensor& tensor) {
    if (is_statistic(op_, argument)) return true;
    if (state.table.computed_value(tensor) != nullptr) return false;
    // A weight may be mapped from its file, and stays so. A frozen one still has autograd's record.
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    if (!tensor.storage().resizable() && base.unsafeGetTensorImpl()->autograd_meta() == nullptr) return true;
    return c10::isIntegralType(tensor.scalar_type(), false) &&
           std::cmp_less_equal(tensor.nbytes(), kMaxCopiedIndexBytes);
  }

  void add_input(const at::Tensor& tensor, void* value) {
    is_complete_ = is_complete_ && value != nullptr;
    if (!is_complete_) return;
    const auto known = std::ranges::find(inputs_, value);
    operation_->views.emplace_back(tensor, static_cast<int32_t>(known - inputs_.begin()));
    known != inputs_.end() ? core->release(value) : inputs_.push_back(value);
  }

  void add_result(const at::Tensor& result, size_t index, uint32_t place) {
    // Bytes are a kernel's own notes.
    if (result.numel() == 0 || (result.scalar_type() == at::kByte && index > 0)) return;
    const auto shares = [&](const at::Tensor& other) { return other.is_alias_of(result); };
    is_complete_ = is_complete_ && is_dense(result) && !arguments_.shares_input(result) &&
                   std::ranges::none_of(outputs_, shares);
    if (!is_complete_) return;
    operation_->outputs.push_back(
        {View(result, -1), whole_storage_of(result).elements, static_cast<int32_t>(index), place});
    outputs_.push_back(result);
  }

  void add_written(View& view, const at::Tensor& tensor) {
    if (!is_complete_) return;
    if (view.flat < 0) view.flat = operation_->input_count + static_cast<int32_t>(outputs_.size());
    if (std::ranges::any_of(outputs_, [&](const at::Tensor& other) { return other.is_alias_of(tensor); })) {
      is_complete_ = view.flat < operation_->input_count;
      return;
    }
    operation_->outputs.push_back({view, whole_storage_of(tensor).elements});
    outputs_.push_back(tensor);
  }

  const c10::OperatorHandle& op_;
  const Arguments& arguments_;
  WhynanShadowRule rule_;
  std::unique_ptr<Operation> operation_ = std::make_unique<Operation>();
  c10::SmallVector<void*, 6> inputs_;
  c10::SmallVector<at::Tensor, 4> outputs_;
  c10::SmallVector<std::pair<size_t, at::Tensor>, 2> written_;  // with the index of its view
  int64_t read_elements_ = 0;
  bool is_complete_ = true;
};

// Gives the values of `source` the type, the layout and the device of `result`. The core will own it.
Operation* conversion(const at::Tensor& source, const at::Tensor& result) {
  return new Operation{.device = result.device(),
                       .views = {View(source, 0)},
                       .outputs = {{View(result, -1), whole_storage_of(result).elements, 0}},
                       .input_count = 1};
}

// As in loading weights. To follow that would keep the file's tensors alive.
bool copies_exact_values(const WhynanShadowRule& rule, const Arguments& arguments) {
  if (!rule.is_copy || !arguments.plan.writes || !arguments.values[0].isTensor() ||
      !arguments.values[1].isTensor())
    return false;
  const at::Tensor& target = arguments.values[0].toTensor();
  const at::Tensor& source = arguments.values[1].toTensor();
  return is_dense(target) && is_dense(source) && target.scalar_type() == source.scalar_type() &&
         state.table.computed_value(source) == nullptr &&
         (covers_storage(target) || state.table.computed_value(target) == nullptr);
}

template <class Visit>
void for_each_target(const c10::OperatorHandle& op, const Arguments& arguments, const Visit& visit) {
  for (size_t index = 0; index < arguments.values.size(); ++index) {
    const Role role = arguments.role(index);
    if (role != kWritten && role != kOut) continue;
    for_each_tensor(arguments.values[index], [&](const at::Tensor& tensor, uint32_t) {
      if (is_dense(tensor)) visit(tensor, role, is_statistic(op, index));
    });
  }
}

}  // namespace

void start(const WhynanShadowApi* given) {
  // A forked child has none of its parent's devices or threads, and leaves the parent's graph alone.
  static const int kOnce = pthread_atfork(nullptr, nullptr, [] {
    state.is_on = false;
    ops_to_rest = INT64_MAX;
  });
  static_cast<void>(kOnce);
  ops_to_rest = INT64_MAX;
  if (!state.is_on && given == nullptr) return;
  const std::lock_guard lock(state.mutex);
  state.table.clear();
  state.has_gradients = false;
  state.is_on = given != nullptr;
  if (!state.is_on) return;
  core = given;
  core->start(&kRuntime);
  ops_to_rest = 0;
}

void judge_result(const at::Tensor& tensor, const void* op) {
  with_shadow([&] { judge(kWhynanResult, op, tensor); });
}

void follow_conversion(const at::Tensor& exact, const at::Tensor& tensor, const void* op) {
  with_shadow([&] {
    if (!is_dense(exact) || !is_dense(tensor) || state.table.has(tensor)) return;
    void* input = Table::leaf_for(whole_storage_of(exact));
    if (input == nullptr) return;
    const Flat flat = whole_storage_of(tensor);
    WhynanShadowOutput output{dtype_with_type(flat.type), flat.elements};
    const WhynanShadowCall call{{.op = op, .stack = current_stack()},
                                conversion(exact, tensor),
                                &input,
                                1,
                                &output,
                                1,
                                flat.elements};
    core->follow(&call);
    core->release(input);
    if (output.value != nullptr) state.table.set(tensor, output.value, false);
  });
}

bool wants_replay(int64_t ops, int64_t input_bytes) {
  bool wants = false;
  with_shadow([&] { wants = core->wants_replay(ops, input_bytes); });
  return wants;
}

void take_from_twin(const at::Tensor& tensor, const at::Tensor& twin, bool is_gradient) {
  with_shadow([&] {
    if (!is_dense(tensor) || !is_dense(twin) || tensor.scalar_type() != twin.scalar_type() ||
        tensor.sizes() != twin.sizes())
      return;
    void* input = state.table.computed_value(twin);
    if (input == nullptr || !covers_storage(tensor)) return;
    // The compiler may have chosen another layout.
    if (void* value = core->follow_move(conversion(twin, tensor), input, whole_storage_of(tensor).elements))
      state.table.set(tensor, value, is_gradient);
    state.has_gradients = state.has_gradients || is_gradient;
    runs_passes = runs_passes || tensor.requires_grad();
  });
}

void let_go() {
  with_shadow([] {
    state.table.prune(0);
    core->recount();
  });
}

void before_unseen_write(const at::Tensor& tensor) {
  with_shadow([&] {
    if (!is_dense(tensor)) return;
    state.table.before_write(tensor, false);
    state.table.forget(tensor);
  });
}

void Call::begin() {
  with_shadow([&] {
    has_begun_ = true;
    if (state.has_gradients && runs_passes && running_node() == 0) judge_gradients();
    const WhynanShadowRule rule = core->rule_of(arguments_.plan.op);
    if (!arguments_.values.empty() && arguments_.values[0].isTensor() &&
        arguments_.values[0].toTensor().defined()) {
      const at::Tensor& first = arguments_.values[0].toTensor();
      if (rule.is_result) judge(kWhynanResult, arguments_.plan.op, first);
      // A backward pass starts by making a 1 that is like its loss.
      if (rule.is_template && first.requires_grad() && first.dim() == 0)
        judge(kWhynanLoss, arguments_.plan.op, first);
    }
    is_followed_ = rule.can_follow && !rule.is_template && is_repeatable(op_, arguments_) &&
                   !copies_exact_values(rule, arguments_);
    const bool is_factory = std::ranges::none_of(arguments_.values, &c10::IValue::isTensor);
    if (is_factory || rule.is_template || rule.is_copy) core->recount();
    if (!arguments_.plan.writes) return;
    c10::SmallVector<void*, 4> computed;
    arguments_.for_each_input([&](const at::Tensor& input, uint32_t) {
      if (void* value = is_dense(input) ? state.table.computed_value(input) : nullptr)
        computed.push_back(value);
    });
    for_each_target(op_, arguments_, [&](const at::Tensor& target, Role, bool is_statistic) {
      const Flat flat = whole_storage_of(target);
      is_followed_ =
          is_followed_ && (is_statistic || core->follows_write(dtype_with_type(flat.type), flat.elements,
                                                               computed.data(), computed.size()));
    });
    for_each_target(op_, arguments_, [&](const at::Tensor& target, Role role, bool is_statistic) {
      const bool is_read = is_followed_ && !is_statistic && !Encoder::replaces(rule, role, target);
      is_followed_ = state.table.before_write(target, is_read) && is_followed_;
    });
  });
}

void Call::finish(Results results, const CallFacts& facts) {
  with_shadow([&] {
    runs_passes = runs_passes || facts.differentiable;
    Encoder encoder(op_, arguments_);
    const bool is_encoded = is_followed_ && encoder.encode(results);
    if (arguments_.plan.writes)
      for_each_target(op_, arguments_,
                      [](const at::Tensor& target, Role, bool) { state.table.forget(target); });
    if (!is_encoded) return;
    encoder.follow(facts.call_of(arguments_.plan));
    state.has_gradients = state.has_gradients || facts.running_node != 0;
    state.table.prune(kOpsBetweenPrunings);
  });
}

}  // namespace whynan::torch_adapter::shadow
