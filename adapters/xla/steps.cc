#include "steps.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "whynan/base/thresholds.h"

namespace whynan::xla {
namespace {

// No more than a LossHistory has before its first jump, so that each of its jumps is one here.
constexpr size_t kLatestLosses = 10;
constexpr size_t kHashedBytes = 256;

std::string_view bytes_of(const Value& value) {
  return {static_cast<const char*>(value.view.data), static_cast<size_t>(value.bytes())};
}

}  // namespace

void Steps::define(int64_t number, std::vector<size_t> losses, std::vector<size_t> hashed, size_t inputs) {
  const std::lock_guard lock(mutex);
  plans_[number] = {.losses = std::move(losses), .hashed = std::move(hashed), .inputs = inputs};
}

void Steps::set_wanted(int64_t number, bool is_wanted) {
  const std::lock_guard lock(mutex);
  if (const auto known = plans_.find(number); known != plans_.end()) {
    known->second.may_copy = true;
    known->second.is_wanted = is_wanted;
  }
}

void Steps::keep(int64_t number, std::span<const Value> values) {
  const std::lock_guard lock(mutex);
  const auto known = plans_.find(number);
  if (known == plans_.end()) return;
  Plan& plan = known->second;
  Call& call = kept_.emplace_back(Call{.program = number});
  has_any_ = true;
  for (const size_t place : plan.losses)
    call.losses.push_back(load_element(values[place].view.dtype, values[place].view.data));
  for (const size_t place : plan.hashed)
    call.hashes.push_back(std::hash<std::string_view>()(bytes_of(values[place]).substr(0, kHashedBytes)));

  // Python learns of a jump only when donated inputs are gone.
  const double loss = std::accumulate(call.losses.begin(), call.losses.end(), 0.0);
  const bool may_be_jump = plan.latest.size() == kLatestLosses && loss > 0 &&
                           std::ranges::all_of(plan.latest, [&](double earlier) {
                             return loss > threshold::kJumpOverHighest * earlier;
                           });
  if (plan.latest.size() == kLatestLosses) plan.latest.pop_front();
  plan.latest.push_back(loss);
  if (!plan.is_wanted && !(plan.may_copy && may_be_jump)) return;
  for (const Value& input : values.first(plan.inputs)) call.inputs.emplace_back(bytes_of(input));
}

std::vector<Steps::Call> Steps::take() {
  const std::lock_guard lock(mutex);
  has_any_ = false;
  return std::exchange(kept_, {});
}

void Steps::clear() {
  take();
  const std::lock_guard lock(mutex);
  plans_.clear();
}

}  // namespace whynan::xla
