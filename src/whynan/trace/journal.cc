#include "whynan/trace/journal.h"

#include <algorithm>

namespace whynan {
namespace {

template <class T>
const T& find_or_empty(const std::unordered_map<uint32_t, T>& table, uint32_t id) {
  static const T kEmpty;
  const auto found = table.find(id);
  return found == table.end() ? kEmpty : found->second;
}

}  // namespace

const Frame* Stack::user_frame() const {
  const auto own =
      std::find_if(frames.begin(), frames.end(), [](const Frame& frame) { return !frame.library; });
  if (own != frames.end()) return &*own;
  return frames.empty() ? nullptr : &frames.front();
}

void Journal::add(Record record) {
  if (const auto* about = std::get_if<Process>(&record)) {
    process = *about;
  } else if (auto* stack = std::get_if<Stack>(&record)) {
    const uint32_t id = stack->id;
    stacks[id] = std::move(*stack);
  } else if (auto* site = std::get_if<Site>(&record)) {
    const uint32_t id = site->id;
    sites[id] = std::move(*site);
  } else if (auto* birth = std::get_if<Birth>(&record)) {
    const uint64_t id = birth->id;
    births[id] = std::move(*birth);
  } else if (auto* sink = std::get_if<Sink>(&record)) {
    sinks.push_back(std::move(*sink));
  } else if (const auto* scale = std::get_if<LossScale>(&record)) {
    loss_scales.push_back(*scale);
  } else if (const auto* alert = std::get_if<Alert>(&record)) {
    alerts.push_back(*alert);
  } else if (auto* rounding = std::get_if<Rounding>(&record)) {
    roundings.push_back(std::move(*rounding));
  } else if (auto* profile = std::get_if<RoundingProfile>(&record)) {
    rounding_profiles.push_back(std::move(*profile));
  } else if (const auto* summary = std::get_if<StepSummary>(&record)) {
    step_summaries.push_back(*summary);
  } else if (auto* table = std::get_if<ParameterTable>(&record)) {
    const int64_t optimizer = table->optimizer;
    parameter_tables[optimizer] = std::move(*table);
  } else if (auto* hashes = std::get_if<ParameterHashes>(&record)) {
    parameter_hashes.push_back(std::move(*hashes));
  } else if (const auto* symptom = std::get_if<Symptom>(&record)) {
    symptoms[{symptom->kind, symptom->optimizer}] = *symptom;
    if (symptom->is_withdrawn) symptoms.erase({symptom->kind, symptom->optimizer});
  } else if (const auto* chart_step = std::get_if<ChartStep>(&record)) {
    chart_steps.push_back(*chart_step);
  } else if (auto* reproducer = std::get_if<Reproducer>(&record)) {
    reproducers[reproducer->birth] = std::move(reproducer->folder);
  } else if (auto* totals = std::get_if<Progress>(&record)) {
    progress = std::move(*totals);
  }
}

void Journal::keep_cited_sites() {
  std::unordered_map<uint32_t, Site> cited;
  const auto keep = [&](uint32_t id) { cited.insert(sites.extract(id)); };
  for (const auto& [id, birth] : births) {
    keep(birth.site);
    std::for_each(birth.masks.begin(), birth.masks.end(), keep);
    for (const Evidence& operand : birth.operands) keep(operand.producer);
  }
  for (const Sink& sink : sinks) {
    keep(sink.site);
    for (const Hop& hop : sink.path) keep(hop.site);
  }
  for (const Alert& alert : alerts) {
    keep(alert.site);
    keep(alert.limit_site);
  }
  for (const Rounding& rounding : roundings) {
    for (const uint32_t id : {rounding.site, rounding.amplifier, rounding.sink_site}) keep(id);
    std::for_each(rounding.other_sites.begin(), rounding.other_sites.end(), keep);
  }
  for (const RoundingProfile& profile : rounding_profiles) {
    keep(profile.sink_site);
    for (const SiteError& module : profile.modules) keep(module.site);
  }
  for (const auto& [key, symptom] : symptoms) keep(symptom.site);
  sites = std::move(cited);
}

const Site& Journal::site(uint32_t id) const { return find_or_empty(sites, id); }

const Stack& Journal::stack_of(uint32_t site_id) const { return find_or_empty(stacks, site(site_id).stack); }

}  // namespace whynan
