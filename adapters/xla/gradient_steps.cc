#include "gradient_steps.h"

#include <algorithm>

#include "whynan/capture/values.h"

namespace whynan::xla {

bool GradientSteps::repeats(int64_t site) {
  const std::lock_guard lock(mutex_);
  return std::find(sites_.begin(), sites_.end(), site) != sites_.end();
}

void GradientSteps::begin(int64_t site, bool updated) {
  const std::lock_guard lock(mutex_);
  if (std::find(sites_.begin(), sites_.end(), site) != sites_.end()) {
    Recorder& recorder = Recorder::instance();
    // The recorder may have ended the step itself, on seeing the next forward pass.
    if (updated && recorder.step() == step_) recorder.weight_updated();
    recorder.update_over();
    step_ = recorder.step();
    Values::instance().next_step();
    closing_site_ = sites_.back();
    sites_.clear();
  }
  sites_.push_back(site);
}

void GradientSteps::end(int64_t site) {
  const std::lock_guard lock(mutex_);
  // So that the batch which is prepared next belongs to the next step.
  if (site == closing_site_) Recorder::instance().weight_updated();
}

void GradientSteps::clear() {
  const std::lock_guard lock(mutex_);
  sites_.clear();
  closing_site_ = -1;
  step_ = 0;
  undecided = false;
}

}  // namespace whynan::xla
