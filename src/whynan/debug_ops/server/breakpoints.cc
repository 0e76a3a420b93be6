#include "whynan/debug_ops/server/breakpoints.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "whynan/health/scan.h"

namespace whynan::tfdbg {

std::string Breakpoint::text() const {
  const DTypeInfo& type = info(tf::dtype_of(tensor.type));
  std::string line =
      fmt::format("breakpoint {}: client {} waits at {}, {} [{}]", number, client, key,
                  tensor.type == tf::kString ? "string" : type.name, fmt::join(tensor.shape, ", "));
  if (!tensor.has_numbers() || type.kind == DTypeKind::kComplex) return line;
  const Health health = summarize(tensor.view(), {.threads = 1});
  line += fmt::format(": {} NaN, {} infinite", health.nan, health.neg_inf + health.pos_inf);
  if (health.min <= health.max) line += fmt::format(", finite from {:.4g} to {:.4g}", health.min, health.max);
  return line;
}

Breakpoints::Pointer Breakpoints::add(int64_t client, std::string key, const tf::Tensor& tensor) {
  auto breakpoint = std::make_shared<Breakpoint>(
      Breakpoint{0, client, std::move(key), tensor.has_numbers() ? tf::Tensor::copy(tensor.view()) : tensor});
  const std::scoped_lock lock(mutex_);
  breakpoint->number = ++last_number_;
  if (!closed_) waiting_[breakpoint->number] = breakpoint;
  changed_.notify_all();
  return breakpoint;
}

void Breakpoints::wait_for_release(int64_t number) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !waiting_.contains(number); });
}

std::vector<Breakpoints::Pointer> Breakpoints::waiting(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return !waiting_.empty(); });
  std::vector<Pointer> all;
  for (const auto& [number, breakpoint] : waiting_) all.push_back(breakpoint);
  return all;
}

size_t Breakpoints::release(std::optional<int64_t> number) {
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
  return number ? waiting_.erase(*number) : std::exchange(waiting_, {}).size();
}

void Breakpoints::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  waiting_.clear();
  changed_.notify_all();
}

}  // namespace whynan::tfdbg
