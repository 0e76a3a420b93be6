#pragma once

#include <array>
#include <deque>
#include <memory>

#include "whynan/ops/op_rule.h"
#include "whynan/trace/reader.h"

// Pairs the ops of two processes.
namespace whynan::diff {

// A site, by what survives a renamed script, another folder and shifted lines.
struct Spot {
  Site site;
  Stack stack;
  OpTraits traits;
  bool is_random = false;
  size_t line = 0;               // a hash of the text that called the op
  std::array<size_t, 4> keys{};  // each matches more loosely than the one before

  [[nodiscard]] const std::string& op() const { return site.inner_op.empty() ? site.op : site.inner_op; }
  [[nodiscard]] bool loads() const { return stack.role == Role::kLoading; }
  [[nodiscard]] bool is_derivative() const { return !site.inner_op.empty(); }
};

// Whether the program says something else at two paired sites.
inline bool is_edited(const Spot& a, const Spot& b) {
  // A view's derivative, or a sum of gradients, goes by the name of whichever op is next to it.
  if (a.is_derivative() && b.is_derivative() && a.site.op != b.site.op) return a.op() != b.op();
  return a.line != b.line || a.op() != b.op();
}

// For two sites of one run.
inline bool share_user_line(const Spot& a, const Spot& b) {
  const Frame* one = a.stack.user_frame();
  const Frame* other = b.stack.user_frame();
  return one != nullptr && other != nullptr && one->line == other->line && one->file == other->file;
}

struct RanOp {
  const Spot* spot = nullptr;
  Event event;
  int64_t position = 0;       // in its process
  bool follows_hole = false;  // the events before it were thinned
};

// One process of a run. Its ops point into `spots`.
struct Side {
  Trace& trace;
  std::string process;
  std::deque<Spot> spots;
  std::optional<int64_t> first_hole;  // the last step before any events are missing
};

class AlignedOps {
 public:
  virtual ~AlignedOps() = default;
  virtual void paired(const RanOp& a, const RanOp& b) = 0;
  // `side` is 0 for A and 1 for B.
  virtual void alone(size_t side, const RanOp& op) = 0;
};

// Hands over each side's ops in their order. With `skips_first_step`, it starts at the first step that both
// sides hold from its beginning. It leaves out the steps that were thinned from either side.
void align(Side& a, Side& b, bool skips_first_step, AlignedOps& out);

}  // namespace whynan::diff
