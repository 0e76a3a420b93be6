#pragma once

#include "arguments.h"
#include "whynan/shadow/shadow_api.h"

// Torch's ops as the shadow runs them: as functions from whole storages to whole storages. So views and
// writes in place need no rule of their own.
namespace whynan::torch_adapter::shadow {

// The values of one storage, which nothing writes any more.
struct Flat {
  c10::Storage storage;
  // In its place for a weight in borrowed memory, which the program must be free to give back.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> borrowed;
  c10::ScalarType type = c10::ScalarType::Undefined;
  int64_t elements = 0;
  const c10::StorageImpl* listed_as = nullptr;  // while the table of storages has it as a leaf

  // Undefined if the memory is gone.
  [[nodiscard]] at::Tensor tensor() const;
  [[nodiscard]] bool is_shared() const;
};

// A complex tensor counts as pairs of its parts.
c10::ScalarType element_type(const at::Tensor& tensor);
Flat whole_storage_of(const at::Tensor& tensor);

// A tensor's place in a Flat.
struct View {
  View(const at::Tensor& tensor, int32_t flat);

  c10::SmallVector<int64_t, 3> sizes;
  c10::SmallVector<int64_t, 3> strides;
  int64_t offset;
  c10::ScalarType type;
  int32_t flat;  // one of the op's inputs; past them, a storage that it writes and does not read
};

struct Operation {
  // In `arguments`, each tensor that has a view is replaced by this one.
  static const at::Tensor& placeholder();

  struct Output {
    View view;  // of a result; of a written storage, only its type and `flat`
    int64_t elements;
    int32_t result = -1;  // which of the op's results, or -1 for a written storage
    uint32_t place = 0;   // see for_each_tensor
  };

  std::optional<c10::OperatorHandle> op;  // with none, it converts its input
  const OpPlan* plan = nullptr;
  c10::Device device = c10::kCPU;  // for a conversion
  std::vector<c10::IValue> arguments;
  std::vector<View> views;
  std::vector<Output> outputs;
  int32_t input_count = 0;
};

// Whether the op may write the argument, whatever its schema says. The shadow leaves such tensors alone.
bool is_statistic(const c10::OperatorHandle& op, size_t argument);

// See WhynanShadowRuntime.
bool run(void* operation, void* const* inputs, WhynanPrecision precision, void** outputs);
void* read(void* flat, const void** data, uint8_t* dtype);

}  // namespace whynan::torch_adapter::shadow
