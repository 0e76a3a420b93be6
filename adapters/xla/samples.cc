#include "samples.h"

#include <algorithm>

namespace whynan::xla {

void Samples::set_sampled(int64_t number, bool is_sampled, int64_t work) {
  const std::lock_guard lock(mutex);
  const auto index = static_cast<size_t>(number);
  choices_.resize(std::max(choices_.size(), index + 1));
  choices_[index] = {is_sampled, work};
}

void Samples::rest(int64_t work) {
  const std::lock_guard lock(mutex);
  rest_ = work;
}

bool Samples::is_sampled(int64_t number) {
  const std::lock_guard lock(mutex);
  if (number >= std::ssize(choices_)) return false;
  const Choice& choice = choices_[static_cast<size_t>(number)];
  if (rest_ <= 0) return choice.is_sampled;
  rest_ -= choice.work;
  return false;
}

void Samples::keep(int64_t number, std::span<const Value> ends) {
  // Python takes each as its call returns, unless several threads make calls at once.
  constexpr size_t kMaxKept = 2;
  Sample sample{number, {}};
  for (const Value& end : ends)
    sample.second.emplace_back(static_cast<const char*>(end.view.data), static_cast<size_t>(end.bytes()));
  const std::lock_guard lock(mutex);
  if (kept_.size() < kMaxKept) kept_.push_back(std::move(sample));
  has_any_ = true;
}

std::vector<Samples::Sample> Samples::take() {
  const std::lock_guard lock(mutex);
  has_any_ = false;
  return std::exchange(kept_, {});
}

void Samples::clear() {
  take();
  const std::lock_guard lock(mutex);
  choices_.clear();
  rest_ = 0;
}

}  // namespace whynan::xla
