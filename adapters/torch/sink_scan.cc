#include "sink_scan.h"

#include <forward_list>

#include "device_flags.h"
#include "layouts.h"
#include "tensors.h"

namespace whynan::torch_adapter {
namespace {

template <class Use>
bool with_operands(c10::ArrayRef<at::Tensor> tensors, bool only_on_host, const Use& use) {
  c10::SmallVector<WhynanOperand, 32> operands;
  std::forward_list<at::Tensor> stored;
  {
    const std::lock_guard lock(storage_mutex());
    for (const at::Tensor& given : tensors) {
      if (!given.defined() || (only_on_host && given.is_cuda())) continue;
      const at::Tensor& tensor = is_plain(given) ? given : stored.emplace_front(stored_values(given));
      WhynanOperand operand;
      if (!has_floats(tensor) || !describe(tensor, false, operand)) continue;
      if (tensor.is_cpu()) operand.device = 0;  // even under WHYNAN_DEFER
      operands.push_back(operand);
    }
  }
  return operands.empty() || use(operands.data(), operands.size());
}

}  // namespace

bool has_floats(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex()) && is_plain(tensor) &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.numel() > 0;
}

bool are_sound_on_host(WhynanLook look, c10::ArrayRef<at::Tensor> tensors) {
  return with_operands(tensors, true, [&](const WhynanOperand* operands, size_t count) {
    return api->sentinel()->are_sound(look, operands, count);
  });
}

bool are_sound(WhynanLook look, c10::ArrayRef<at::Tensor> tensors) {
  const auto is_on_gpu = [](const at::Tensor& tensor) { return tensor.defined() && tensor.is_cuda(); };
  return are_sound_on_host(look, tensors) && (std::ranges::none_of(tensors, is_on_gpu) ||
                                              DeviceFlags::instance().read(only(look), look, tensors) == 0);
}

bool account_for(const at::Tensor& tensor, bool was_replayed) {
  return with_operands(tensor, false, [&](const WhynanOperand* operand, size_t) {
    const bool has_origins = api->sentinel()->account_for(operand, was_replayed);
    const std::lock_guard lock(storage_mutex());
    pin(is_plain(tensor) ? tensor : stored_values(tensor));
    return has_origins;
  });
}

}  // namespace whynan::torch_adapter
