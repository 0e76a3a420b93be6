#include "gradient_steps.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "whynan/record/values.h"

namespace whynan::xla {
namespace {

// Equal values do not show that no update was made, as a warm-up may start at a rate of 0. Nor do equal
// addresses, as buffers are donated. So this is of both: each address, and a sample of what is there.
uint64_t print_of(std::span<const Value> weights) {
  constexpr int64_t kSamples = 32;
  uint64_t print = 1;
  const auto mix = [&](uint64_t word) {
    print = (print ^ word) * 0x9E3779B97F4A7C15U;
    print ^= print >> 32U;
  };
  for (const Value& weight : weights) {
    mix(reinterpret_cast<uintptr_t>(weight.home));
    const int64_t bytes = weight.bytes();
    for (int64_t at = 0; at < bytes; at += std::max<int64_t>(8, bytes / kSamples)) {
      uint64_t word = 0;
      std::memcpy(&word, static_cast<const char*>(weight.view.data) + at,
                  static_cast<size_t>(std::min<int64_t>(8, bytes - at)));
      mix(word);
    }
  }
  return print;
}

}  // namespace

bool GradientSteps::is_in_round(int64_t site) const {
  return std::find(sites_.begin(), sites_.end(), site) != sites_.end();
}

bool GradientSteps::is_last_round() const {
  return optimizer_rounds_ != 0 ? round_ >= optimizer_rounds_ : round_ == usual_rounds_;
}

bool GradientSteps::closes_step(int64_t site) {
  return !weights_[site].are_kept && (optimizer_rounds_ == 0 || is_last_round());
}

void GradientSteps::count_update() const {
  Recorder& recorder = Recorder::instance();
  // The recorder may have ended the step itself, on seeing the next forward pass.
  if (recorder.step() == step_) recorder.weight_updated();
}

bool GradientSteps::repeats(int64_t site) {
  const std::lock_guard lock(mutex_);
  return is_in_round(site);
}

void GradientSteps::weights_are(int64_t site, std::span<const Value> weights) {
  if (weights.empty()) return;
  const uint64_t print = print_of(weights);
  const std::lock_guard lock(mutex_);
  Weights& known = weights_[site];
  known = {print, known.print == print};
}

void GradientSteps::accumulates(int64_t rounds) {
  const std::lock_guard lock(mutex_);
  optimizer_rounds_ = rounds;
}

bool GradientSteps::is_gathering() {
  const std::lock_guard lock(mutex_);
  return round_ < optimizer_rounds_;
}

void GradientSteps::scaler_skipped() {
  const std::lock_guard lock(mutex_);
  for (auto& [site, known] : weights_) known.are_kept = false;
  if (optimizer_rounds_ != 0) count_update();
}

void GradientSteps::expect(int64_t site) {
  const std::lock_guard lock(mutex_);
  if (is_in_round(site) && closes_step(site)) count_update();
}

void GradientSteps::begin(int64_t site, bool counts) {
  const std::lock_guard lock(mutex_);
  if (is_in_round(site)) {
    if (counts && closes_step(site)) {
      count_update();
      usual_rounds_ = std::exchange(round_, 1);
    } else if (counts) {
      ++round_;
    }
    Recorder::instance().update_over();
    step_ = Recorder::instance().step();
    Values::instance().next_step();
    closing_site_ = sites_.back();
    sites_.clear();
  }
  weights_[site].are_kept = false;
  sites_.push_back(site);
}

void GradientSteps::end(int64_t site, bool has_updated) {
  const std::lock_guard lock(mutex_);
  // So that the batch which is prepared next belongs to the next step.
  const bool is_first_update = has_updated && !sites_.empty() && site == sites_.front();
  if ((is_first_update || site == closing_site_) && is_last_round()) count_update();
}

void GradientSteps::finish() {
  const std::lock_guard lock(mutex_);
  if (round_ >= optimizer_rounds_) count_update();
}

void GradientSteps::clear() {
  const std::lock_guard lock(mutex_);
  sites_.clear();
  weights_.clear();
  closing_site_ = -1;
  step_ = optimizer_rounds_ = 0;
  round_ = usual_rounds_ = 1;
  undecided = false;
}

}  // namespace whynan::xla
