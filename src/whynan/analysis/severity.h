#pragma once

#include <set>

#include "whynan/analysis/report.h"
#include "whynan/trace/journal.h"

namespace whynan {

// Why a sink weighs what it does, where that is not plain from its kind.
enum class Circumstance : uint8_t {
  kNone,
  kPardoned,       // an overflow in a step that the loss scaler skipped
  kScaleCollapse,  // such overflows, to no end
  kSkippedBatch,
  kStalled,  // the program skipped the batch, and never made another update
  kInfiniteMetric,
  kHandled,
};

struct Judgement {
  Severity severity = Severity::kNone;
  Circumstance circumstance = Circumstance::kNone;
};

// Weighs the sinks of one process.
class Judge {
 public:
  // With `live`, the program has not had its chance to skip the current step yet.
  Judge(const Journal& journal, bool live);

  [[nodiscard]] Judgement weigh(const Sink& sink, const Birth& birth) const;

 private:
  void find_collapse();
  [[nodiscard]] bool is_in_skipped_step(const Sink& sink, const Birth& birth) const;
  [[nodiscard]] bool follows_from_overflow(const Sink& sink, const Birth& birth) const;
  [[nodiscard]] Judgement weigh_guarded(const Birth& birth) const;
  [[nodiscard]] Judgement weigh_escape(const Sink& sink, const Birth& birth) const;
  [[nodiscard]] bool is_doubtful_infinity(const Sink& sink, const Birth& birth) const;

  const Journal& journal_;
  bool live_;
  std::set<int64_t> skipped_steps_;
  std::set<int64_t> collapsing_steps_;
  std::map<int64_t, uint64_t> first_wrong_zero_;  // by step, its sequence number
  std::set<uint64_t> trained_on_;                 // births that reached a loss
  std::set<uint64_t> turned_down_;  // those that reached one, were tested for, and then led to no update
  std::map<uint32_t, const Sink*> first_sinks_;  // by birth site
  std::map<uint32_t, std::set<uint64_t>> births_since_last_update_;
};

}  // namespace whynan
