#include "whynan/analysis/post_mortem.h"
#include "whynan/report/json_values.h"

namespace whynan::json {
namespace {

Json of_saved_checkpoint(const SavedCheckpoint& checkpoint) {
  constexpr std::array kStates = {"finite", "non-finite", "unread"};
  return {{"path", checkpoint.path},
          {"step", or_null(checkpoint.step)},
          {"state", kStates.at(checkpoint.state)},
          {"tensors", checkpoint.tensors},
          {"bad_tensors", checkpoint.bad_tensors}};
}

Json of_drift(const Drift& drift) {
  return {{"name", drift.name},
          {"first", drift.first},
          {"last", drift.last},
          {"from", strict(drift.from)},
          {"to", strict(drift.to)}};
}

Json of_logged_event(const LoggedEvent& event) {
  constexpr std::array kKinds = {"jump", "rise", "non-finite"};
  return {{"kind", kKinds.at(event.kind)},
          {"tag", event.tag},
          {"step", event.step},
          {"usual", or_null(event.usual, strict)},
          {"value", strict(event.value)},
          {"lasts", event.lasts}};
}

}  // namespace

Json of_post_mortem(const PostMortem& story) {
  const auto path_or_null = [](const std::string& path) { return path.empty() ? Json() : Json(path); };
  const auto of_run = [](const auto& run) {
    return Json{{"path", run.first}, {"verdict", name_of(run.second)}};
  };
  return {{"checkpoints", list(story.checkpoints, of_saved_checkpoint)},
          {"last_good", path_or_null(story.last_good)},
          {"first_bad", path_or_null(story.first_bad)},
          {"resume_from", path_or_null(story.resume_from)},
          {"drift", list(story.drifts, of_drift)},
          {"logs", list(story.events, of_logged_event)},
          {"other_runs", list(story.other_runs, of_run)}};
}

}  // namespace whynan::json
