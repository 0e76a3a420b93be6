// The recorder's side of the filters for steps and modules.

#include "whynan/record/recorder.h"

namespace whynan {

bool Recorder::is_watched(const CapturedOp& op, const Moment& moment) {
  if (!filters_) return true;
  uint32_t stack = sites_.stack_of(moment.site);
  // A derivative that is written by hand belongs to the module of its forward op.
  if (op.raw.running_node != 0 && !sites_.facts(stack).in_module)
    stack = sites_.stack_of(sites_.site_of_node(op.raw.running_node));
  const bool has_module = scope_.has_module_of(stack, sites_);
  if (!scope_.has_step(moment.step)) return false;
  scope_.note_watched_step();
  return has_module;
}

bool Recorder::can_skip(const CapturedOp& op, const OpCall& call) {
  // An op with a place has been checked already, and the sentinel level's replay must miss nothing.
  if (!filters_ || op.place != nullptr || options_.level == Level::kSentinel) return false;
  if (is_watched(op, call.moment)) return false;
  const auto is_on_device = std::mem_fn(&Operand::is_on_device);
  if (std::any_of(op.inputs.begin(), op.inputs.end(), is_on_device) ||
      std::any_of(op.outputs.begin(), op.outputs.end(), is_on_device)) {
    // A device tells too late whether a watched module has just given this op a bad value.
    if (scope_.has_step(call.moment.step) || !std::all_of(op.outputs.begin(), op.outputs.end(), is_on_device))
      return false;
  }
  return !must_follow(call, hints(call.moment.site), !lineage_.weights_are_ruined());
}

bool Recorder::skip(const CapturedOp& op) {
  if (!filters_ || !can_skip(op, prepare(op))) return false;
  const Moment moment = next_call(op).moment;
  for (const Operand& output : op.outputs) mark_unchecked(output, moment);
  has_skipped_ = true;
  count_left_out(1);
  return true;
}

void Recorder::count_left_out(int64_t ops) {
  for (; ops > 0; --ops) journal_writer().add_gap(scope_.gap(), false);
}

void Recorder::count_ops(int64_t count) {
  while_recording([&] {
    if (!filters_) return journal_writer().count_ops(count);
    if (!scope_.has_step(training_.step_of(Phase::kForward))) return count_left_out(count);
    scope_.note_watched_step();
    // The sentinel level has shown every module in its first steps. Compiled code does not show its own.
    if (options_.level != Level::kSentinel) scope_.note_nameless_ops();
    if (options_.level == Level::kSentinel && !scope_.has_met_a_module()) return count_left_out(count);
    journal_writer().count_ops(count);
  });
}

void Recorder::suspect_skipped_ops() {
  if (has_skipped_ && !lineage_.weights_are_ruined()) doubts_state_ = true;
}

void Recorder::note_missed_filters() {
  if (!filters_) return;
  for (const std::string& miss : scope_.misses(training_.step(), training_.trains()))
    journal_writer().add_gap(miss, false);
}

}  // namespace whynan
