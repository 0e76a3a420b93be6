#pragma once

#include "whynan/lineage/op_call.h"
#include "whynan/record/filters.h"
#include "whynan/record/site_table.h"

namespace whynan {

// Applies the filters to the ops of one recording.
class Scope {
 public:
  Scope() = default;
  explicit Scope(Filters filters);

  [[nodiscard]] bool has_step(int64_t step) const { return filters_.steps.contains(step); }
  bool has_module_of(uint32_t stack, const SiteTable& sites);
  // Whether `modules` has matched, or is not set.
  [[nodiscard]] bool has_met_a_module() const;

  // What the ops that are left out are counted as.
  [[nodiscard]] const std::string& gap() const { return gap_; }
  // A line for each filter that matched nothing in a process that has reached `last_step`.
  [[nodiscard]] std::vector<std::string> misses(int64_t last_step, bool trains) const;
  void note_watched_step() { has_met_a_step_ = true; }
  void note_nameless_ops() { has_nameless_ops_ = true; }

 private:
  bool has_module(const std::string& path);

  Filters filters_;
  std::string gap_;
  int process_ = 0;  // that began the recording
  std::vector<std::optional<bool>> by_stack_;
  std::vector<bool> matched_;  // for each of `modules`
  std::string example_;        // of a module's path
  bool has_met_a_step_ = false;
  bool has_nameless_ops_ = false;
};

// Whether lineage needs an op that the filters leave out: it is a sink, or may move a known non-finite value.
bool must_follow(const OpCall& call, const SiteHints& hints, bool follows_origins);

// After an op has written `output` with no check.
void mark_unchecked(const Operand& output, const Moment& now);

}  // namespace whynan
