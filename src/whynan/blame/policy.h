#pragma once

#include "whynan/blame/conduct.h"
#include "whynan/blame/report.h"

namespace whynan {

// What a finding says went wrong, where the kind of its sink does not tell.
enum class Reason : uint8_t {
  kNone,
  kScaleCollapse,  // the loss scaler skipped steps to no end
  kSkippedBatch,
  kStalled,  // the program skipped the batch, and never made another update
  kInfiniteMetric,
};

struct Judgement {
  Severity severity = Severity::kNone;
  Reason reason = Reason::kNone;
  std::string_view rule;    // the name of the one that decided
  std::string_view excuse;  // that rule's words, for the list of ignored values
};

// Whether a comparison was the condition of a loop, in Python or in a graph.
bool ends_loop(const Journal& journal, const Sink& sink);

// The one rulebook: it says whether a value that reached a sink did harm.
//
// A trace holds facts alone: where each non-finite value was born, where it arrived, and what the program did
// then. The policy is an ordered list of named rules over those facts. The first rule that applies to a sink
// gives its severity, and a sink to which none applies is a fault. No rule reads source text or
// calls a runtime, so all runtimes are judged alike, and a stored trace can be judged again by better rules.
// docs/blame.md lists the rules by name.
class Policy {
 public:
  // For the sinks of one process. With `live`, it has not had its chance to skip the current step yet.
  Policy(const Journal& journal, bool live) : conduct_(journal, live) {}

  [[nodiscard]] Judgement judge(const Sink& sink, const Birth& birth) const;

  static std::vector<std::string_view> rule_names();

 private:
  Conduct conduct_;
};

}  // namespace whynan
