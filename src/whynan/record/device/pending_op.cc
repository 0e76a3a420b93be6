#include "whynan/record/device/pending_op.h"

#include "whynan/health/device/plan.h"

namespace whynan {

void PendingOperands::assign(std::span<const Operand> live, std::vector<std::shared_ptr<Storage>> storages) {
  operands_.assign(live.begin(), live.end());
  storages_ = std::move(storages);
  size_t dimensions = 0;
  for (const Operand& operand : live) dimensions += operand.view.shape.size() + operand.view.strides.size();
  dimensions_.reserve(dimensions);  // views point into it
  const auto keep = [&](std::span<const int64_t> numbers) {
    dimensions_.insert(dimensions_.end(), numbers.begin(), numbers.end());
    return std::span(dimensions_).last(numbers.size());
  };
  for (size_t index = 0; index < operands_.size(); ++index) {
    Operand& operand = operands_[index];
    TensorView& view = operand.view;
    operand.storage = storages_[index].get();
    operand.health = {};
    if (operand.storage == nullptr) {
      view.data = &scalars_.emplace_front(load_at(view, 0));
    } else {
      view = {nullptr, view.dtype, keep(view.shape), keep(view.strides), Device::kCuda, view.device_index};
    }
  }
}

void PendingDeviceOp::take(const device::Result& result, std::span<Operand* const> operands, int witnessed) {
  for (size_t index = 0; index < operands.size(); ++index) {
    const device::Reading& reading = result.readings[index];
    Operand& operand = *operands[index];
    if (reading.depth == device::Depth::kNone) continue;
    operand.health = device::health_of(reading, operand.view);
    if (reading.depth != device::Depth::kExamination) continue;
    const DType part = info(operand.view.dtype).part;
    Landmarks& found =
        landmarks.emplace_front(Landmarks{.first_nan = load_element(part, &reading.first_nan)});
    for (const ValueClass kind : kBadClasses)
      found.first[kind] =
          static_cast<size_t>(reading.tally.first[kind] / (part == operand.view.dtype ? 1 : 2));
    operand.landmarks = &found;
  }
  for (const device::Witness& seen : std::span(result.witnesses, result.witness_count)) {
    const auto value = [&](int index) {
      return load_element(operands[index]->view.dtype, &seen.bits[index]);
    };
    Witness& witness = witnesses.emplace_back(Witness{static_cast<size_t>(seen.position), value(0)});
    witness.inputs.resize(inputs.all().size());
    for (int index = 1; index < witnessed; ++index)
      witness.inputs[operands[index] - inputs.all().data()] = value(index);
  }
}

static_assert(int{kNan} == device::kNanClass && int{kPosInf} == device::kPosInfClass &&
              int{kNegInf} == device::kNegInfClass);

}  // namespace whynan
