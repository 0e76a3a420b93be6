#include "whynan/shadow/shadow_api.h"

#include "whynan/shadow/recorded_shadow.h"

namespace whynan::shadow {
namespace {

const WhynanShadowRuntime* runtime = nullptr;
RecordedShadow* recorded = nullptr;  // never destroyed at exit, when the framework may be gone

class ForeignTensor final : public Tensor {
 public:
  explicit ForeignTensor(void* tensor) : handle(tensor) {}
  ForeignTensor(const ForeignTensor&) = delete;
  ForeignTensor& operator=(const ForeignTensor&) = delete;
  ~ForeignTensor() override { runtime->free_tensor(handle); }

  [[nodiscard]] HostValues read() const override {
    const void* data = nullptr;
    uint8_t dtype = 0;
    void* owner = runtime->read(handle, &data, &dtype);
    if (owner == nullptr) return {};
    return {data, static_cast<DType>(dtype), std::make_shared<ForeignTensor>(owner)};
  }
  [[nodiscard]] bool is_shared() const override { return runtime->is_shared(handle); }

  void* const handle;
};

class ForeignOperation final : public Operation {
 public:
  explicit ForeignOperation(void* handle) : handle_(handle) {}
  ForeignOperation(const ForeignOperation&) = delete;
  ForeignOperation& operator=(const ForeignOperation&) = delete;
  ~ForeignOperation() override { runtime->free_operation(handle_); }

  bool run(std::span<const TensorPtr> inputs, const Precision& precision,
           std::span<TensorPtr> outputs) override {
    std::vector<void*> handles(inputs.size() + outputs.size());
    for (size_t index = 0; index < inputs.size(); ++index)
      handles[index] = static_cast<const ForeignTensor&>(*inputs[index]).handle;
    const WhynanPrecision given{static_cast<WhynanCompute>(precision.type), precision.rounds_results,
                                static_cast<uint8_t>(precision.as), precision.scaled_peak()};
    void** results = handles.data() + inputs.size();
    if (!runtime->run(handle_, handles.data(), given, results)) return false;
    for (TensorPtr& output : outputs) output = std::make_shared<ForeignTensor>(*results++);
    return true;
  }

 private:
  void* handle_;
};

Value* value_at(void* value) { return static_cast<Value*>(value); }
std::vector<Value*> values_at(void* const* values, size_t count) {
  std::vector<Value*> typed(count);
  std::transform(values, values + count, typed.begin(), value_at);
  return typed;
}
const OpTraits& traits_of(const void* op) { return static_cast<const Op*>(op)->traits; }
Moment moment_of(const WhynanCall& place) { return Recorder::instance().recall({place, {}, {}}); }

// Short of memory, the shadow checks less, and the verdict says how much.
template <class Work>
auto or_nothing(const Work& work) noexcept {
  try {
    return work(recorded->shadow);
  } catch (const std::exception&) {
    return decltype(work(recorded->shadow))();
  }
}

WhynanShadowRule rule_of(const void* op) noexcept {
  using namespace op_flag;
  const OpTraits& traits = traits_of(op);
  return {Shadow::can_follow(traits), traits.is(kEscapes),   traits.is(kTemplate),  traits.is(kOverwrites),
          traits.is(kCasts),          traits.asserts_on_gpu, traits.picking_operand};
}

WhynanShadowNext follow(const WhynanShadowCall* given) noexcept {
  return or_nothing([&](Shadow& shadow) {
    Call call{.operation = std::make_unique<ForeignOperation>(given->operation),
              .traits = &traits_of(given->place.op),
              .site = moment_of(given->place).site,
              .is_backward = given->place.running_node != 0,
              .is_differentiable = given->place.differentiable,
              .read_elements = given->read_elements};
    call.inputs = values_at(given->inputs, given->input_count);
    const std::span outputs(given->outputs, given->output_count);
    for (const WhynanShadowOutput& output : outputs)
      call.outputs.push_back({.dtype = static_cast<DType>(output.dtype), .elements = output.elements});
    std::vector<Value*> values(outputs.size());
    const Shadow::Next next = shadow.follow(std::move(call), values);
    for (size_t index = 0; index < outputs.size(); ++index) outputs[index].value = values[index];
    return static_cast<WhynanShadowNext>(next);
  });
}

void judge(WhynanShadowSink sink, const WhynanCall* place, void* value, const WhynanOperand* part,
           void* real) noexcept {
  constexpr std::array kSinks = {RoundingSink::kResult, RoundingSink::kLoss, RoundingSink::kRanking,
                                 RoundingSink::kOutcome};
  const ForeignTensor tensor(real);
  or_nothing([&](Shadow& shadow) {
    shadow.judge({kSinks[sink],
                  moment_of(*place).site,
                  value_at(value),
                  {{part->shape, part->shape + part->rank},
                   {part->strides, part->strides + part->rank},
                   part->offset}},
                 tensor);
  });
}

void judge_gradients(void* const* values, void* const* real, size_t count) noexcept {
  or_nothing([&](Shadow& shadow) {
    std::vector<TensorPtr> tensors;
    std::vector<Value*> gradients;
    for (size_t index = 0; index < count; ++index) {
      tensors.push_back(std::make_shared<ForeignTensor>(real[index]));
      gradients.push_back(value_at(values[index]));
    }
    shadow.judge_gradients(gradients, tensors);
  });
}

}  // namespace
}  // namespace whynan::shadow

const WhynanShadowApi* whynan_shadow_api() {
  using namespace whynan::shadow;
  using whynan::DType;
  static constexpr WhynanShadowApi kApi{
      .start =
          [](const WhynanShadowRuntime* given) {
            runtime = given;
            delete std::exchange(recorded, new RecordedShadow);
          },
      .rule_of = rule_of,
      .follows_write =
          [](uint8_t dtype, int64_t elements, void* const* inputs, size_t count) {
            return or_nothing([&](Shadow& shadow) {
              return shadow.follows_write(static_cast<DType>(dtype), elements, values_at(inputs, count));
            });
          },
      .has_room_for_copy = [](int64_t bytes) { return recorded->shadow.has_room_for_copy(bytes); },
      .recount = [] { recorded->shadow.recount(); },
      .wants_replay = [](int64_t ops, int64_t bytes) { return recorded->shadow.wants_replay(ops, bytes); },
      .add_leaf =
          [](void* tensor, uint8_t dtype, int64_t elements) {
            return or_nothing([&](Shadow& shadow) -> void* {
              return shadow.add_leaf(std::make_shared<ForeignTensor>(tensor), static_cast<DType>(dtype),
                                     elements);
            });
          },
      .follow = follow,
      .follow_move =
          [](void* operation, void* input, int64_t elements) {
            return or_nothing([&](Shadow& shadow) -> void* {
              return shadow.follow_move(std::make_unique<ForeignOperation>(operation), value_at(input),
                                        elements);
            });
          },
      .hold = [](void* value) { recorded->shadow.hold(value_at(value)); },
      .release = [](void* value) { or_nothing([&](Shadow& shadow) { shadow.release(value_at(value)); }); },
      .note_number =
          [](void* value, double number) {
            or_nothing([&](Shadow& shadow) { shadow.note_number(*value_at(value), number); });
          },
      .is_inexact = [](void* value) { return Shadow::is_inexact(*value_at(value)); },
      .judge = judge,
      .judge_gradients = judge_gradients,
      .ops_to_rest = [] { return or_nothing([](Shadow& shadow) { return shadow.ops_to_rest(); }); },
  };
  return &kApi;
}
