#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "whynan/trace/records.h"

namespace whynan {

// Where a received value was born, once analysis has put that birth in the place of its arrival.
struct Birthplace {
  std::string process;
  uint64_t birth = 0;
  size_t departure = 0;           // the sink there by which it left
  bool follows_overflow = false;  // an overflow had become a wrong zero there, earlier in the step
};

// All that one process recorded but its events: what a verdict is made from. Fed live or from a file.
struct Journal {
  Process process;
  std::unordered_map<uint32_t, Stack> stacks;
  std::unordered_map<uint32_t, Site> sites;
  std::map<uint64_t, Birth> births;
  std::vector<Sink> sinks;
  std::vector<LossScale> loss_scales;
  std::vector<Alert> alerts;
  std::vector<Rounding> roundings;
  std::vector<RoundingProfile> rounding_profiles;
  std::vector<StepSummary> step_summaries;
  std::map<int64_t, ParameterTable> parameter_tables;  // by optimizer
  std::vector<ParameterHashes> parameter_hashes;
  std::map<std::pair<SymptomKind, int64_t>, Symptom> symptoms;  // by kind and optimizer; none is withdrawn
  std::vector<ChartStep> chart_steps;
  std::map<uint64_t, std::string> reproducers;  // by birth
  Progress progress;
  std::map<uint64_t, Birthplace> born_elsewhere;
  bool is_running = false;    // its process was, when it was read
  bool is_from_dump = false;  // another tool recorded it, and knew nothing of loss scalers

  void add(Record record);
  // Drops the sites that no other record names.
  void keep_cited_sites();

  // An id that was never defined gives an empty site or stack.
  [[nodiscard]] const Site& site(uint32_t id) const;
  [[nodiscard]] const Stack& stack_of(uint32_t site_id) const;
};

}  // namespace whynan
