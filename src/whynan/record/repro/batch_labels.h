#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "whynan/tensor/tensor_view.h"

namespace whynan {

// The index in the data set of each row of a batch.
using DatasetIndices = std::shared_ptr<const Shape>;

// What the program calls the tensors of its batches, and where their rows came from. An adapter says so by
// address, and takes it back before the memory is freed. Thread-safe.
class BatchLabels {
 public:
  struct Label {
    std::string name;
    int64_t elements = 0;
    DatasetIndices indices;
  };

  static BatchLabels& instance();

  // An empty name, or null indices, leave what is known as it is.
  void add(const void* data, Label label);
  void remove(const void* data);
  [[nodiscard]] Label find(const void* data) const;

  // Those of the batch that the latest forward pass has read; null if they are not known.
  void set_current(DatasetIndices indices);
  // Empty unless that batch has `row_count` rows.
  [[nodiscard]] Shape indices_of(const Shape& rows, int64_t row_count) const;

 private:
  BatchLabels();

  mutable std::mutex mutex_;
  std::atomic<bool> is_empty_ = true;
  std::unordered_map<const void*, Label> labels_;
  DatasetIndices current_;
};

}  // namespace whynan
