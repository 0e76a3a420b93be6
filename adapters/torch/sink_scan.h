#pragma once

#include <ATen/core/Tensor.h>

#include "whynan/record/sentinel/sentinel_api.h"

namespace whynan::torch_adapter {

bool has_floats(const at::Tensor& tensor);

// Check the floating-point ones among the tensors. Those on a GPU take a few launches, and one wait.
bool are_sound(WhynanLook look, c10::ArrayRef<at::Tensor> tensors);
bool are_sound_on_host(WhynanLook look, c10::ArrayRef<at::Tensor> tensors);

// See WhynanSentinelApi::account_for.
bool account_for(const at::Tensor& tensor, bool was_replayed);

}  // namespace whynan::torch_adapter
