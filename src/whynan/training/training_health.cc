#include "whynan/training/training_health.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace whynan::training {
namespace {

// The first steps are all sampled: more of them for a small model, whose runs are short and cheap to sample.
constexpr int64_t kFirstSamples = 32;
constexpr int64_t kFirstSamplesIfSmall = 256;
constexpr int64_t kSmallModel = 1 << 18;
// Later, so many steps in a row, at each power of two and in each period.
constexpr int64_t kSamplesInRow = 4;
constexpr int64_t kSamplePeriod = 256;
// A noisy loss would ask for samples all the time. It gets so many, and then one step in that many.
constexpr int64_t kFreeExtraSamples = 128;
constexpr int64_t kStepsPerExtraSample = 64;
// Each doubling of the steps adds this many summaries.
constexpr int64_t kSummariesPerDoubling = 256;
// Symptoms that are not of one optimizer go under this number.
constexpr int64_t kNoOptimizer = -1;

bool is_power_of_two(int64_t number) { return std::has_single_bit(static_cast<uint64_t>(number)); }

bool is_periodic(int64_t count) {
  const int64_t first = count - count % kSamplesInRow;
  return first % kSamplePeriod == 0 || is_power_of_two(first);
}

// The steps at which ranks are compared. Each is sampled on every rank.
bool is_hashed(int64_t count) {
  return count < kSamplesInRow ||
         (count < kFirstSamples ? count % kSamplesInRow == 0 : is_power_of_two(count));
}

bool is_finite(const Sample& sample) {
  return std::isfinite(sample.distance(sample.before, sample.after) + sample.norm(sample.gradient));
}

}  // namespace

bool TrainingHealth::add_loss(double loss, double scale, uint32_t site) {
  loss_sum_ += loss;
  scale_ = scale;
  if (site != 0) loss_site_ = site;
  const bool is_highest = passes_++ == 0 || loss > highest_loss_;
  if (is_highest) highest_loss_ = loss;
  const auto known = optimizers_.find(last_with_loss_);
  const bool is_jump = known != optimizers_.end() && std::isfinite(loss) && known->second.alternations < 2 &&
                       known->second.losses.is_jump(loss);
  has_jumped_ = has_jumped_ || is_jump;
  return is_jump && is_highest;
}

bool TrainingHealth::wants_sample(uint64_t id) const {
  const auto known = optimizers_.find(id);
  if (known == optimizers_.end()) return true;
  const Optimizer& optimizer = known->second;
  if (optimizer.steps < optimizer.first_samples || is_periodic(optimizer.steps)) return true;
  const int64_t allowed = kFreeExtraSamples + optimizer.steps / kStepsPerExtraSample;
  // A spike may come after a long rise has used up the allowance.
  if (has_jumped_ || optimizer.spikes.wants_sample()) return optimizer.extra_samples < 2 * allowed;
  return optimizer.divergence.wants_sample() && optimizer.extra_samples < allowed;
}

void TrainingHealth::add_step(uint64_t id, Step step, uint32_t site, bool has_ranks) {
  const auto [entry, is_new] = optimizers_.try_emplace(id);
  Optimizer& optimizer = entry->second;
  if (is_new) optimizer = {.number = optimizer_count_++, .first_samples = kFirstSamples};
  if (site != 0) optimizer.site = site;
  idle_.optimizer_stepped();
  optimizer.is_warming_up = step.rate > optimizer.rate;
  optimizer.rate = step.rate;
  if (step.sample != nullptr && !is_finite(*step.sample)) step.sample = nullptr;
  if (passes_ > 0) {
    if (std::exchange(last_with_loss_, id) != id && !is_new) ++optimizer.alternations;
    judge_loss(optimizer, step);
  }
  // With no `after`, it has only the gradient of a jump, and weights from some steps before.
  if (step.sample != nullptr && step.sample->after.empty()) step.sample = nullptr;
  if (const Sample* sample = step.sample) {
    int64_t elements = 0;
    sample->for_each([&](const Parameter& parameter, size_t first) {
      elements += parameter.elements;
      const auto gradient = sample->gradient.subspan(first, parameter.picked);
      if (parameter.has_gradient) idle_.note_gradient(parameter.id, is_zero(gradient));
    });
    if (elements <= kSmallModel) optimizer.first_samples = kFirstSamplesIfSmall;
    if (optimizer.steps >= optimizer.first_samples && !is_periodic(optimizer.steps))
      ++optimizer.extra_samples;
    optimizer.updates.add(step, optimizer.steps);
  }
  if (step.sample != nullptr && has_ranks && is_hashed(optimizer.steps)) {
    ParameterHashes hashes = optimizer.updates.hashes();
    hashes.optimizer = optimizer.number;
    hashes.step = step.number;
    records_.emplace_back(std::move(hashes));
  }
  summarise(optimizer, step);
  ++optimizer.steps;
  // So that a run that is killed has one too.
  if (optimizer.steps >= kFirstSamples && is_power_of_two(optimizer.steps)) write_table(optimizer);
  if (step.sample != nullptr || !optimizer.written.empty()) write_symptoms(optimizer, false);
  skip_step();
}

void TrainingHealth::skip_step() {
  loss_sum_ = 0;
  passes_ = 0;
  has_jumped_ = false;
  trial_.reset();
}

void TrainingHealth::judge_loss(Optimizer& optimizer, Step& step) {
  const double loss = loss_sum_ / static_cast<double>(passes_);
  if (!std::isfinite(loss)) return;
  step.loss = loss;
  optimizer.loss_site = loss_site_;
  if (const Sample* sample = step.sample; sample != nullptr && !sample->taken.empty()) {
    step.slope.assign(sample->taken.begin(), sample->taken.end());
    for (size_t index = 0; index < sample->stale.size(); ++index) step.slope[index] -= sample->stale[index];
    for (double& value : step.slope) value /= scale_ * static_cast<double>(passes_);
    if (!std::isfinite(sample->norm(step.slope))) step.slope.clear();
  }
  // Where optimizers take turns with losses of their own, as in a GAN, each one's work raises the others'.
  if (optimizer.alternations >= 2) return optimizer.losses.add(loss);
  if (!optimizer.divergence.symptom()) optimizer.spikes.add(step, optimizer.losses, trial_);
  optimizer.losses.add(loss);
  optimizer.divergence.add(step, optimizer.losses);
}

void TrainingHealth::summarise(Optimizer& optimizer, const Step& step) {
  StepSummary& summary = optimizer.summary;
  if (summary.steps++ == 0) summary.step = step.number;
  summary.rate = step.rate;
  if (step.loss) {
    const double mean = summary.loss.value_or(0);
    summary.loss = mean + (*step.loss - mean) / static_cast<double>(++optimizer.summed_losses);
    summary.highest_loss = std::max(summary.highest_loss.value_or(*step.loss), *step.loss);
  }
  if (const Sample* sample = step.sample) {
    const double norm = step.slope.empty() ? sample->norm(sample->gradient)
                                           : sample->norm(step.slope) * static_cast<double>(passes_);
    summary.gradient_norm = std::max(summary.gradient_norm.value_or(0), norm);
    if (const double size = sample->norm(sample->before); size > 0)
      summary.update_size = sample->distance(sample->after, sample->before) / size;
  }
  const auto doubling = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(optimizer.steps)));
  if (summary.steps >= doubling / kSummariesPerDoubling) end_summary(optimizer);
}

void TrainingHealth::end_summary(Optimizer& optimizer) {
  if (optimizer.summary.steps == 0) return;
  optimizer.summary.optimizer = optimizer.number;
  // One step's highest loss is its mean.
  if (optimizer.summed_losses == 1) optimizer.summary.highest_loss.reset();
  optimizer.summed_losses = 0;
  records_.emplace_back(std::exchange(optimizer.summary, {}));
}

void TrainingHealth::write_table(Optimizer& optimizer) {
  if (std::exchange(optimizer.summarised_steps, optimizer.steps) == optimizer.steps) return;
  ParameterTable table = optimizer.updates.table();
  table.optimizer = optimizer.number;
  records_.emplace_back(std::move(table));
}

void TrainingHealth::write_symptoms(Optimizer& optimizer, bool is_settled) {
  std::vector<Symptom> now = optimizer.updates.symptoms(optimizer.losses);
  // While the rate rises, the updates may yet become large enough.
  if (optimizer.is_warming_up && !is_settled)
    std::erase_if(now, [](const Symptom& one) { return one.kind == SymptomKind::kUpdateRoundedAway; });
  for (Symptom& symptom : now) symptom.site = optimizer.site;
  if (optimizer.alternations < 2) {
    const std::optional<Symptom>& divergence = optimizer.divergence.symptom();
    std::optional<Symptom> spike = optimizer.spikes.symptom(optimizer.losses);
    // The jump was then only the start of the divergence.
    if (spike && divergence && spike->reason != SymptomReason::kSwampedState &&
        (spike->reason != SymptomReason::kBatch || spike->step > divergence->step + kSamplesInRow))
      spike.reset();
    for (const std::optional<Symptom>& symptom : {spike, divergence}) {
      if (symptom) now.emplace_back(*symptom).site = optimizer.loss_site;
    }
  }
  for (Symptom& symptom : now) symptom.optimizer = optimizer.number;
  write_changes(optimizer.written, std::move(now), is_settled);
}

void TrainingHealth::write_changes(std::vector<Symptom>& written, std::vector<Symptom> now,
                                   bool with_figures) {
  const auto lacks = [](const std::vector<Symptom>& list, const Symptom& symptom) {
    return std::ranges::count(list, symptom.kind, &Symptom::kind) == 0;
  };
  for (const Symptom& symptom : written) {
    if (lacks(now, symptom)) records_.emplace_back(Symptom{symptom.kind, symptom.optimizer, true});
  }
  for (const Symptom& symptom : now) {
    if (with_figures || lacks(written, symptom)) records_.emplace_back(symptom);
  }
  written = std::move(now);
}

void TrainingHealth::surveyed(uint32_t site) {
  std::vector<Symptom> now;
  if (const std::optional<Symptom>& symptom = idle_.symptom()) {
    now.push_back(*symptom);
    now[0].optimizer = kNoOptimizer;
    now[0].site = site != 0 ? site : loss_site_;
  }
  const bool is_another = !now.empty() && !written_idle_.empty() && now[0].name != written_idle_[0].name;
  write_changes(written_idle_, std::move(now), is_another);
}

void TrainingHealth::settle(Optimizer& optimizer) {
  if (optimizer.settled_steps == optimizer.steps) return;
  optimizer.settled_steps = optimizer.steps;
  end_summary(optimizer);
  write_table(optimizer);
  write_symptoms(optimizer, true);
}

void TrainingHealth::settle() {
  for (auto& [id, optimizer] : optimizers_) settle(optimizer);
}

void TrainingHealth::optimizer_freed(uint64_t id) {
  if (auto node = optimizers_.extract(id)) settle(node.mapped());
}

}  // namespace whynan::training
