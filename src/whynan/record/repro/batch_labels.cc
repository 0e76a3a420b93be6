#include "whynan/record/repro/batch_labels.h"

#include <pthread.h>

namespace whynan {

BatchLabels& BatchLabels::instance() {
  static auto& labels = *new BatchLabels;
  return labels;
}

BatchLabels::BatchLabels() {
  // A loader's workers are forked, and another thread may hold the lock just then.
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&instance().mutex_); });
}

void BatchLabels::add(const void* data, Label label) {
  const std::lock_guard lock(mutex_);
  Label& known = labels_[data];
  if (!label.name.empty()) known.name = std::move(label.name);
  if (label.indices) known.indices = std::move(label.indices);
  known.elements = label.elements;
  is_empty_ = false;
}

void BatchLabels::remove(const void* data) {
  const std::lock_guard lock(mutex_);
  labels_.erase(data);
  is_empty_ = labels_.empty();
}

BatchLabels::Label BatchLabels::find(const void* data) const {
  if (is_empty_) return {};
  const std::lock_guard lock(mutex_);
  const auto found = labels_.find(data);
  return found != labels_.end() ? found->second : Label();
}

void BatchLabels::set_current(DatasetIndices indices) {
  const std::lock_guard lock(mutex_);
  current_ = std::move(indices);
}

Shape BatchLabels::indices_of(const Shape& rows, int64_t row_count) const {
  const std::lock_guard lock(mutex_);
  if (!current_ || std::ssize(*current_) != row_count) return {};
  Shape indices;
  for (const int64_t row : rows) indices.push_back(current_->at(static_cast<size_t>(row)));
  return indices;
}

}  // namespace whynan
