#include "whynan/analysis/history/history.h"

#include <unistd.h>

#include <cmath>
#include <deque>
#include <utility>

#include "whynan/analysis/event_walk.h"
#include "whynan/analysis/history/training_history.h"
#include "whynan/analysis/tensor_table.h"
#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"
#include "whynan/health/masks.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

constexpr int64_t kMaxCloseUpColumns = 160;
constexpr size_t kMaxLossScales = 1000;

enum NonFinite : uint8_t { kHasNan = 1, kHasPosInf = 2, kHasNegInf = 4, kIsFlagged = 8 };

uint8_t non_finite_in(const Output& output) {
  const Health& health = output.health;
  if (!health.has_non_finite()) return output.flagged ? kIsFlagged : 0;
  return (health.has_nan ? kHasNan : 0) | (health.has_pos_inf ? kHasPosInf : 0) |
         (health.has_neg_inf ? kHasNegInf : 0);
}

// Tells the large finite constants that stand in for an infinity, such as -1e9, from computed magnitudes.
class FiniteMasks {
 public:
  // A round number is taken for a constant only if `may_be_new`.
  bool holds(double largest, bool may_be_new) {
    if (std::ranges::any_of(masks_, [&](double mask) { return is_near_mask(largest, mask); })) return true;
    const bool is_mask = may_be_new ? is_mask_constant(largest) : is_type_limit(largest);
    if (is_mask) masks_.push_back(largest);
    return is_mask;
  }

 private:
  std::vector<double> masks_;
};

// A graph's nodes are as many as its ops, so they go by their scope.
std::string module_of(const Stack& stack) {
  const size_t slash = stack.names_node() ? stack.name.rfind('/') : std::string::npos;
  return stack.name.substr(0, slash == 0 ? std::string::npos : slash);
}

// The steps that lead up to a finding, with some calm before them.
std::pair<int64_t, int64_t> steps_around(const Finding& finding) {
  const int64_t step = std::clamp<int64_t>(finding.step.value_or(0), 0, INT64_MAX / 2);
  const int64_t span = finding.growth ? step - std::clamp<int64_t>(finding.growth->first_step, 0, step) : 0;
  return {step - span - std::max<int64_t>(span / 2, 30), step + std::max<int64_t>(span / 8, 4)};
}

class Historian {
 public:
  explicit Historian(const Report& report)
      : root_(report.findings.empty() ? nullptr : report.findings.data()),
        has_infinite_masks_(std::any_of(report.ignored.begin(), report.ignored.end(),
                                        [](const Ignored& source) { return source.value < 0; })) {
    if (root_ != nullptr && root_->step) window_ = steps_around(*root_);
    if (report.steps < kLeastSteps) by_call_.emplace(History::kMaxColumns);
  }

  // `counts_steps` is false for a process that has none of its own, such as a data loader's worker.
  void add(const Journal& journal, const Event& event, bool counts_steps) {
    if (std::exchange(journal_, &journal) != &journal) begin_process();
    if (!first_step_) first_step_ = event.step.value_or(0);
    Caller* caller = nullptr;
    Cell cell;
    for (const Output& output : event.outputs) {
      const bool is_float = is_inexact(output.dtype) || output.dtype == DType::kUnknown;
      if (!is_float || !(output.flagged || output.health.knows(Health::kFlags))) continue;
      if (caller == nullptr) caller = &caller_of(event.site);
      const Cell own = cell_of(*caller, event, output);
      add_to_row(*caller->entry, event, output, own);
      cell.add(own);
    }
    if (caller != nullptr) add_to_maps(*caller, event, cell, counts_steps);
  }

  // The next journal may lie where this one did.
  void begin_process() {
    callers_.clear();
    first_step_.reset();
  }

  void finish(History& history, TensorTable& table) {
    history.has_steps = !by_call_ || by_step_.last() - by_step_.first() >= kLeastSteps;
    history.whole = std::move(history.has_steps ? by_step_ : *by_call_);
    const auto length = [](const HeatMap& map) { return map.last() - map.first(); };
    if (history.has_steps && !close_up_.rows().empty() && length(close_up_) < length(history.whole) / 2)
      history.close_up = std::move(close_up_);
    history.bands = std::move(bands_);
    const auto spot_of = [&](const Sighting& seen) {
      return Spot{seen.module / band_size_, seen.is_gradient, history.has_steps ? seen.step : seen.call};
    };
    if (fault_) history.fault = spot_of(*fault_);
    if (growth_ && history.has_steps) history.growth = spot_of(*growth_);

    std::vector<Entry*> order;
    for (Entry& entry : entries_) order.push_back(&entry);
    std::stable_sort(order.begin(), order.end(),
                     [](const Entry* a, const Entry* b) { return a->harmed < b->harmed; });
    for (Entry* entry : order) {
      if (!history.has_steps) entry->forget_steps();
      table.rows.push_back(std::move(entry->row));
      history.sites.push_back(std::move(entry->site));
    }
  }

 private:
  static constexpr int64_t kLeastSteps = 2;

  // The step, whether the rank is another than the root cause's, and the sequence number.
  using Time = std::tuple<int64_t, bool, uint64_t>;
  static constexpr Time kNever{INT64_MAX, true, UINT64_MAX};

  // One op of one line of one module, whoever calls it.
  struct Entry {
    TensorRow row;
    SiteHistory site;
    size_t module = 0;
    Time harmed = kNever;

    void forget_steps() {
      row.step = site.peak_step = site.histogram_step = std::nullopt;
      if (site.earliest) site.earliest->step.reset();
    }
  };

  // A site of the process that is being read.
  struct Caller {
    Entry* entry = nullptr;
    bool writes_constants = false;
    uint8_t usual = 0;  // the NonFinite kinds that it gave before the root cause
    int64_t calls = 0;
  };

  struct Sighting {
    size_t module = 0;
    bool is_gradient = false;
    int64_t step = 0;
    int64_t call = 0;
    Time time;
  };

  Caller& caller_of(uint32_t id) {
    const auto [known, is_new] = callers_.try_emplace(id);
    if (!is_new) return known->second;
    const Site& site = journal_->site(id);
    const Stack& stack = journal_->stack_of(id);
    const std::string line = stack.frames.empty() ? "" : place(stack);
    const std::string op =
        site.inner_op.empty() || site.inner_op == site.op ? site.op : site.op + "/" + site.inner_op;
    Entry*& entry = entry_by_key_[{stack.name, line, op, site.phase}];
    if (entry == nullptr) {
      entry = &entries_.emplace_back(Entry{{.file = line, .name = stack.name, .op = op}, {site.phase}});
      const Frame* frame = stack.name.empty() ? stack.user_frame() : nullptr;
      entry->module = frame != nullptr     ? add_module(line, frame->source)
                      : stack.name.empty() ? add_module(site.op, "")
                                           : add_module(module_of(stack), "");
    }
    using namespace op_flag;
    return known->second = {entry, op_traits(site.op).is(kSelects | kOverwrites | kTemplate)};
  }

  size_t add_module(const std::string& name, const std::string& source) {
    const auto [known, is_new] = modules_.try_emplace(name, modules_.size());
    if (!is_new) return known->second;
    if (known->second / band_size_ == History::kMaxBands) fold_bands();
    if (known->second % band_size_ == 0) bands_.push_back({.first = name, .source = source});
    bands_.back().last = name;
    ++bands_.back().count;
    return known->second;
  }

  void fold_bands() {
    for (size_t band = 0; band < bands_.size(); band += 2)
      bands_[band / 2] = {bands_[band].first, bands_[band + 1].last, 2 * bands_[band].count};
    bands_.resize(bands_.size() / 2);
    band_size_ *= 2;
    by_step_.fold_rows();
    close_up_.fold_rows();
    if (by_call_) by_call_->fold_rows();
  }

  [[nodiscard]] Time time_of(const Event& event) const {
    return {event.step.value_or(0), journal_->process.rank != root_->rank, event.sequence};
  }

  [[nodiscard]] bool follows_birth(const Event& event) const {
    if (root_ == nullptr || root_->is_of_training) return false;
    // A batch may have been made in another process, which has its own numbers.
    const uint64_t sequence = root_->phase == Phase::kInput ? 0 : root_->birth.sequence;
    return time_of(event) >= Time(root_->step.value_or(root_->birth.step.value_or(0)), false, sequence);
  }

  Cell cell_of(Caller& caller, const Event& event, const Output& output) {
    Cell cell;
    const Health& health = output.health;
    const uint8_t kinds = non_finite_in(output);
    if (const std::optional<double> largest = largest_of(health); largest && std::isfinite(*largest)) {
      const bool may_be_new =
          caller.writes_constants || (caller.calls == 0 && event.step.value_or(0) == first_step_);
      if (caller.entry->site.phase != Phase::kBackward && masks_.holds(*largest, may_be_new)) {
        cell.mark = Cell::kMask;
      } else if (kinds == 0 || *largest > 0) {
        cell.largest = *largest;
      }
    } else {
      cell.mark = Cell::kFinite;
    }
    if (kinds == 0) return cell;
    const bool is_late = follows_birth(event);
    if (!is_late) caller.usual |= kinds;
    const bool is_birth = is_late && event.sequence == root_->birth.sequence;
    const bool is_masked = has_infinite_masks_ && kinds == kHasNegInf;
    if (is_birth || (!is_masked && (kinds & ~caller.usual) != 0)) {
      cell.mark = kinds == kIsFlagged      ? Cell::kFlagged
                  : (kinds & kHasNan) != 0 ? Cell::kNan
                                           : Cell::kInfinite;
    } else {
      cell.mark = is_masked ? Cell::kMask : Cell::kUnblamed;
    }
    return cell;
  }

  void add_to_row(Entry& entry, const Event& event, const Output& output, const Cell& cell) {
    TensorRow& row = entry.row;
    if (cell.largest > entry.site.peak.value_or(-1)) {
      entry.site.peak = cell.largest;
      entry.site.peak_step = event.step;
    }
    const bool is_bad = cell.mark >= Cell::kFlagged;
    if (entry.harmed != kNever && !(is_bad && time_of(event) < entry.harmed)) return;
    if (output.histogram && !output.histogram->buckets.empty())
      add_histogram(entry, event, *output.histogram);
    if (!is_bad && row.health.knows(Health::kSignCounts) && !output.health.knows(Health::kSignCounts)) return;
    row.type = output.dtype == DType::kUnknown ? "" : info(output.dtype).name;
    row.shape = output.shape;
    row.step = event.step;
    row.health = output.health;
    row.note = cell.mark == Cell::kMask ? "holds a mask" : cell.mark == Cell::kUnblamed ? "not blamed" : "";
    if (!is_bad) return;
    if (!output.health.has_non_finite()) row.note = "NaN or infinite";
    row.severity = root_->severity;
    entry.harmed = time_of(event);
  }

  static void add_histogram(Entry& entry, const Event& event, const Histogram& histogram) {
    SiteHistory& site = entry.site;
    if (entry.row.histogram && event.step < site.histogram_step) return;  // another rank's
    if (entry.row.histogram && !site.earliest && event.step != site.histogram_step)
      site.earliest = {std::move(*entry.row.histogram), site.histogram_step};
    entry.row.histogram = histogram;
    site.histogram_step = event.step;
  }

  void add_to_maps(Caller& caller, const Event& event, const Cell& cell, bool counts_steps) {
    const size_t module = caller.entry->module;
    const size_t band = module / band_size_;
    const bool is_gradient = caller.entry->site.phase == Phase::kBackward;
    const int64_t call = caller.calls++;
    const int64_t step = event.step.value_or(0);
    if (by_call_) by_call_->add(band, is_gradient, call, cell);
    if (!counts_steps && !by_call_) return;
    by_step_.add(band, is_gradient, step, cell);
    if (root_ == nullptr) return;
    if (step >= window_.first && step <= window_.second) close_up_.add(band, is_gradient, step, cell);
    if (cell.mark >= Cell::kFlagged && (!fault_ || time_of(event) < fault_->time))
      fault_ = {module, is_gradient, step, call, time_of(event)};
    // The growth's site is numbered for another reading of the trace, but its last value is exact.
    if (const auto& growth = root_->growth;
        growth && !growth_ && step == growth->last_step && cell.largest == growth->to)
      growth_ = {module, is_gradient, growth->first_step};
  }

  const Finding* root_;
  bool has_infinite_masks_;
  std::pair<int64_t, int64_t> window_{0, -1};
  FiniteMasks masks_;

  const Journal* journal_ = nullptr;
  std::optional<int64_t> first_step_;
  std::unordered_map<uint32_t, Caller> callers_;

  std::deque<Entry> entries_;
  std::map<std::tuple<std::string, std::string, std::string, Phase>, Entry*> entry_by_key_;
  std::unordered_map<std::string, size_t> modules_;
  std::vector<Band> bands_;
  size_t band_size_ = 1;
  HeatMap by_step_{History::kMaxColumns};
  HeatMap close_up_{kMaxCloseUpColumns};
  std::optional<HeatMap> by_call_;  // while the run may turn out to have no steps
  std::optional<Sighting> fault_;
  std::optional<Sighting> growth_;
};

// Returns the steps that the events before and after the range leave to it.
StepRange read_into(Historian& historian, Trace& trace, const EventRange& range) {
  int64_t left = range.most;
  StepRange steps;
  for (const auto& entry : trace.journals) {
    historian.begin_process();
    walk_events(trace, entry.first, [&](const Journal& journal, const Event& event) {
      if (event.sequence < range.since) {
        steps.first = INT64_MAX;
        return true;
      }
      if (steps.first == INT64_MAX && event.step) steps.first = *event.step;
      if (left-- <= 0) {
        if (event.step) steps.last = *event.step - 1;
        return false;
      }
      historian.add(journal, event, trace.replay || journal.progress.trains);
      return true;
    });
    if (trace.replay) break;  // it has gone through every process
  }
  return steps;
}

void add_journal(const Journal& journal, History& history) {
  for (const auto& [id, stack] : journal.stacks) {
    for (const Frame& frame : stack.frames) {
      if (!frame.source.empty()) history.lines[frame.file][frame.line] = frame.source;
    }
  }
  // Ranks share one scale.
  const std::vector<LossScale>& scales = journal.loss_scales;
  if (!history.loss_scales.empty() || scales.empty()) return;
  const size_t stride = scales.size() / kMaxLossScales + 1;
  for (size_t at = 0; at < scales.size(); ++at) {
    history.skipped_steps += scales[at].skipped ? 1 : 0;
    if (at % stride == 0 || at + 1 == scales.size()) history.loss_scales.push_back(scales[at]);
  }
}

}  // namespace

void add_history(Trace& trace, Report& report, const EventRange& range) {
  const size_t known_damage = trace.damage.size();
  Historian historian(report);
  StepRange steps = read_into(historian, trace, range);
  auto history = std::make_shared<History>();
  auto table = std::make_shared<TensorTable>();
  historian.finish(*history, *table);
  for (const auto& [process, journal] : trace.journals) add_journal(journal, *history);
  report.history = std::move(history);
  report.tensors = std::move(table);
  // At some levels a block has fewer events than ops, so they do not show where it ends.
  if (range.most != INT64_MAX) steps.last = std::min(steps.last, report.steps);
  report.training = training_history(trace, report, steps);
  for (const Gap& gap : std::span(trace.damage).subspan(known_damage)) {
    const auto is_same = [&](const Gap& known) { return known.what == gap.what; };
    if (std::none_of(report.unwatched.begin(), report.unwatched.end(), is_same))
      report.unwatched.push_back(gap);
  }
}

void add_own_history(Report& report, uint64_t since) try {
  Trace trace = read_abridged({report.trace});
  std::erase_if(trace.journals, [](const auto& entry) { return entry.second.process.pid != getpid(); });
  add_history(trace, report, {since, report.ops});
} catch (const Error& error) {
  report.errors.emplace_back(error.what());
}

}  // namespace whynan
