#include "whynan/analysis/diff/align.h"

#include <fmt/core.h>

#include <algorithm>
#include <condition_variable>
#include <future>
#include <mutex>

#include "whynan/analysis/event_walk.h"

namespace whynan::diff {
namespace {

constexpr size_t kBatch = 512;
// How far ahead a counterpart is looked for.
constexpr size_t kWindow = 1 << 15;
// A user's line with no more library frames than these inside it chose the op's arguments.
constexpr ptrdiff_t kMaxWrappers = 3;

size_t hash_of(const std::string& text) { return std::hash<std::string>()(text); }

std::string text_of(const Frame& frame) {
  if (frame.source.empty()) return std::to_string(frame.line);
  return frame.source.substr(0, frame.source.find("  #"));
}

bool is_random(const std::string& op) {
  constexpr std::string_view kOthers =
      " normal uniform bernoulli exponential cauchy log_normal geometric multinomial poisson dropout "
      "truncated_normal standard_gamma ";
  return op.starts_with("rand") || op.find("_random") != std::string::npos ||
         kOthers.find(" " + op + " ") != std::string::npos;
}

Spot spot_of(const Journal& journal, uint32_t site) {
  Spot spot{journal.site(site), journal.stack_of(site)};
  spot.traits = op_traits(spot.op() == "load" ? "input" : spot.op());
  spot.is_random = is_random(spot.op());
  std::string line;
  std::string inside;
  if (const Frame* own = spot.stack.user_frame()) {
    const Frame* inner = spot.stack.frames.data();
    if (own != inner) inside = text_of(*inner);
    line = text_of(*inner) + (own != inner && own - inner <= kMaxWrappers ? text_of(*own) : "");
  }
  spot.line = hash_of(line);
  const std::string op = fmt::format("{} {} {}", spot.site.op, spot.site.inner_op, int(spot.site.phase));
  spot.keys = {hash_of(fmt::format("{} {} {}", op, spot.stack.name, line)),
               hash_of(fmt::format("{} {}", op, line)),
               hash_of(fmt::format("{} {} {}", op, spot.stack.name, inside)),
               // Gradients are summed on behalf of whichever op came last.
               hash_of(fmt::format("{} {}", spot.op(), int(spot.site.phase)))};
  return spot;
}

// Readers push their events, and two of them must go in step: each gets a thread, and waits for us.
class OpStream {
 public:
  explicit OpStream(Side& side) : reader_(std::async(std::launch::async, [this, &side] { read(side); })) {}
  ~OpStream() {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
    changed_.notify_all();
  }
  OpStream(const OpStream&) = delete;
  OpStream& operator=(const OpStream&) = delete;

  // Null past the end.
  const RanOp* peek(size_t index) {
    while (index >= ahead_.size() && reader_.valid()) fetch();
    return index < ahead_.size() ? &ahead_[index] : nullptr;
  }
  void pop() { ahead_.pop_front(); }
  // Whether what this side ran in `step` was thinned away, if nothing before its next op is of that step.
  bool has_lost(int64_t step) {
    const RanOp* next = peek(0);
    return next == nullptr ? is_in_hole_ : next->follows_hole && step < next->event.step.value_or(0);
  }

 private:
  void fetch() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !ready_.empty() || is_over_; });
    if (ready_.empty()) return lock.unlock(), reader_.get();
    std::move(ready_.begin(), ready_.end(), std::back_inserter(ahead_));
    ready_.clear();
    changed_.notify_all();
  }

  bool hand_over(std::vector<RanOp>& batch, bool is_last) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return ready_.empty() || is_over_; });
    ready_ = std::exchange(batch, {});
    is_over_ = is_over_ || is_last;
    changed_.notify_all();
    return !is_over_;
  }

  void read(Side& side) {
    std::unordered_map<uint32_t, const Spot*> spots;
    std::vector<RanOp> batch;
    int64_t position = 0;
    int64_t last_step = 0;
    std::optional<int64_t> broken_step;  // with its beginning gone, the rest of a step cannot be aligned
    const EventHandler take = [&](const Journal& journal, const Event& event) {
      if (broken_step && event.step.value_or(0) <= *broken_step) return true;
      const Spot*& spot = spots[event.site];
      if (spot == nullptr) spot = &side.spots.emplace_back(spot_of(journal, event.site));
      last_step = event.step.value_or(0);
      batch.push_back({spot, event, position++, std::exchange(is_in_hole_, false)});
      for (Output& output : batch.back().event.outputs) output.histogram.reset();
      return batch.size() < kBatch || hand_over(batch, false);
    };
    try {
      walk_events(side.trace, side.process, take, [&](int64_t step) {
        if (!side.first_hole) side.first_hole = last_step;
        broken_step = step;
        is_in_hole_ = true;
      });
    } catch (...) {
      hand_over(batch, true);
      throw;
    }
    hand_over(batch, true);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<RanOp> ready_;
  bool is_over_ = false;
  bool is_in_hole_ = false;  // the reader's, until it is done
  std::deque<RanOp> ahead_;
  std::future<void> reader_;  // last, so that it is joined first
};

int64_t step_of(const RanOp& op) { return op.event.step.value_or(0); }

// These hold no values, or are run by a pool of threads in any order.
bool has_no_place(const RanOp& op) {
  return op.spot->traits.is(op_flag::kAllocates | op_flag::kIntroduces) || op.spot->loads();
}

// Autocast puts casts everywhere, so they say nothing of where a run stands.
bool is_landmark(const RanOp& op) { return !has_no_place(op) && op.spot->op() != "cast"; }

using Counts = std::array<size_t, 2>;

class Aligner {
 public:
  Aligner(Side& a, Side& b, AlignedOps& out) : streams_{OpStream(a), OpStream(b)}, out_(out) {}

  void skip_first_step() {
    if (peek(0, 0) == nullptr || peek(1, 0) == nullptr) return;
    const int64_t first = std::max(step_of(*peek(0, 0)), step_of(*peek(1, 0)));
    for (OpStream& stream : streams_) {
      while (stream.peek(0) != nullptr && step_of(*stream.peek(0)) <= first) stream.pop();
    }
  }

  void run() {
    while (peek(0, 0) != nullptr && peek(1, 0) != nullptr) {
      const RanOp& a = *peek(0, 0);
      const RanOp& b = *peek(1, 0);
      if (drop_if_lost(0) || drop_if_lost(1)) continue;
      if (has_no_place(a) || has_no_place(b)) {
        take_alone(has_no_place(a) ? 0 : 1, 1);
      } else if (step_of(a) != step_of(b)) {
        take_alone(step_of(a) < step_of(b) ? 0 : 1, 1);
      } else if (a.spot->keys[0] == b.spot->keys[0]) {
        take_pair();
      } else {
        step_ = step_of(a);
        Counts gap{kWindow, kWindow};
        find_anchor(0, gap);
        // Both heads cannot be the anchor, so this takes at least one op.
        fill(1, gap);
      }
    }
    for (const size_t side : {0, 1}) {
      while (peek(side, 0) != nullptr) {
        if (!drop_if_lost(side)) take_alone(side, 1);
      }
    }
  }

 private:
  const RanOp* peek(size_t side, size_t index) { return streams_[side].peek(index); }

  // An op whose counterpart was thinned is no difference.
  bool drop_if_lost(size_t side) {
    const bool is_lost = streams_[1 - side].has_lost(step_of(*peek(side, 0)));
    if (is_lost) streams_[side].pop();
    return is_lost;
  }

  void take_alone(size_t side, size_t count) {
    for (; count > 0; --count) {
      out_.alone(side, *peek(side, 0));
      streams_[side].pop();
    }
  }

  void take_pair() {
    out_.paired(*peek(0, 0), *peek(1, 0));
    for (OpStream& stream : streams_) stream.pop();
  }

  // Looks within `span` and this step for the nearest ops that are alike, and leaves in `span` how many come
  // before them, or how many there are. The cost is in proportion to that.
  bool find_anchor(size_t outcome, Counts& span) {
    std::array<std::unordered_map<size_t, size_t>, 2> first_at;
    std::optional<Counts> best;
    for (size_t index = 0; index < (best ? (*best)[0] + (*best)[1] : std::max(span[0], span[1])); ++index) {
      for (const size_t side : {0, 1}) {
        if (index >= span[side]) continue;
        const RanOp* op = peek(side, index);
        if (op == nullptr || step_of(*op) != step_) span[side] = index;
        if (index >= span[side] || !is_landmark(*op)) continue;
        first_at[side].try_emplace(op->spot->keys[outcome], index);
        const auto other = first_at[1 - side].find(op->spot->keys[outcome]);
        if (other == first_at[1 - side].end()) continue;
        if (!best || index + other->second < (*best)[0] + (*best)[1])
          best = side == 0 ? Counts{index, other->second} : Counts{other->second, index};
      }
    }
    span = best.value_or(span);
    return best.has_value();
  }

  // Takes the ops of a gap, and pairs those that are alike in a looser way.
  void fill(size_t outcome, Counts gap) {
    if (outcome == Spot().keys.size()) return replace(gap);
    for (Counts before = gap; find_anchor(outcome, before); before = gap) {
      fill(outcome + 1, before);
      take_pair();
      for (const size_t side : {0, 1}) gap[side] -= before[side] + 1;
    }
    fill(outcome + 1, gap);
  }

  // Where one run did this and the other that, the last results stand for each other if their shapes agree.
  void replace(const Counts& gap) {
    Counts end = gap;
    for (const size_t side : {0, 1}) {
      while (end[side] > 0 && !is_landmark(*peek(side, end[side] - 1))) --end[side];
    }
    const bool is_pair = end[0] > 0 && end[1] > 0 && can_replace(*peek(0, end[0] - 1), *peek(1, end[1] - 1));
    if (is_pair) {
      for (const size_t side : {0, 1}) take_alone(side, end[side] - 1);
      take_pair();
    }
    for (const size_t side : {0, 1}) take_alone(side, gap[side] - (is_pair ? end[side] : 0));
  }

  static bool can_replace(const RanOp& a, const RanOp& b) {
    if (a.event.outputs.size() != 1 || b.event.outputs.size() != 1) return false;
    const Output& one = a.event.outputs[0];
    const Output& other = b.event.outputs[0];
    return a.spot->site.phase == Phase::kForward && b.spot->site.phase == Phase::kForward &&
           one.shape == other.shape && is_inexact(one.dtype) == is_inexact(other.dtype);
  }

  std::array<OpStream, 2> streams_;
  AlignedOps& out_;
  int64_t step_ = 0;
};

}  // namespace

void align(Side& a, Side& b, bool skips_first_step, AlignedOps& out) {
  Aligner aligner(a, b, out);
  if (skips_first_step) aligner.skip_first_step();
  aligner.run();
}

}  // namespace whynan::diff
