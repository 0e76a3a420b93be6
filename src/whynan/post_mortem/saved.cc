#include "whynan/post_mortem/saved.h"

#include <fmt/core.h>

#include <set>

#include "whynan/base/words.h"

namespace whynan::post_mortem {
namespace {

std::string without_digits(std::string name) {
  std::erase_if(name, [](char letter) { return letter >= '0' && letter <= '9'; });
  return name;
}

bool has_trainer_state(const Saved& saved) {
  std::error_code missing;
  return fs::exists(saved.files->path / kTrainerState, missing);
}

// A job that is killed while it saves may leave some files whole and the others unwritten.
std::string what_is_missing(const Saved& last, const Saved& before) {
  const bool is_folder = last.files->files.empty();
  if (!is_folder && last.files->files.size() >= before.files->files.size()) return "";
  std::set<std::string> held;
  for (const TensorRow* row : last.rows) held.insert(identity_of(row->file, ""));
  for (const TensorRow* row : before.rows) {
    if (!held.contains(identity_of(row->file, ""))) return fs::path(row->file).filename();
  }
  return std::string(has_trainer_state(before) && !has_trainer_state(last) ? kTrainerState : "");
}

std::string trouble_in(const Saved& saved, std::span<const std::string> errors) {
  const weights::Checkpoint& listing = *saved.listing;
  if (!listing.errors.empty()) return listing.errors[0];
  if (saved.rows.size() < listing.tensors.size()) {
    for (const weights::StoredTensor& tensor : listing.tensors) {
      const auto names_it = [&](const std::string& error) {
        return error.starts_with(tensor.file.native() + ":");
      };
      if (const auto error = std::ranges::find_if(errors, names_it); error != errors.end()) return *error;
    }
    return saved.summary.path + ": some of its tensors could not be read";
  }
  if (const auto note = std::ranges::find_if(listing.skipped, may_concern_weights);
      note != listing.skipped.end())
    return *note;
  return saved.rows.empty() && saved.is_numbered() ? saved.summary.path + ": it holds no weights" : "";
}

// PyTorch's Adam counts its steps in a tensor.
std::optional<int64_t> optimizer_step(const Saved& saved) {
  std::optional<int64_t> step;
  for (const TensorRow* row : saved.rows) {
    if (row->name.ends_with(".step") && row->health.count == 1 && row->health.largest < 0x1p53 &&
        is_optimizer_state(row->file, row->name))
      step = std::max(step.value_or(0), static_cast<int64_t>(row->health.largest));
  }
  return step;
}

}  // namespace

void summarise(std::span<Saved> run, std::span<const std::string> errors) {
  const auto numbered = run.first(static_cast<size_t>(std::ranges::count_if(run, &Saved::is_numbered)));
  // As accelerate's and TensorFlow's do.
  const bool counts_saves =
      std::ranges::adjacent_find(numbered,
                                 [](const Saved& a, const Saved& b) {
                                   return b.files->numbering->number - a.files->numbering->number == 1;
                                 }) != numbered.end() ||
      numbered.size() == 1;
  const bool is_trainers = std::ranges::any_of(numbered, has_trainer_state);
  for (Saved& saved : run) {
    SavedCheckpoint& summary = saved.summary;
    summary.path = saved.files->path.string();
    summary.tensors = std::ssize(saved.rows);
    summary.bad_tensors = std::ranges::count(saved.rows, Severity::kFault, &TensorRow::severity);
    if (const std::optional<Numbering>& numbering = saved.files->numbering) {
      const bool is_step = numbering->unit == Numbering::kStep ||
                           (numbering->unit != Numbering::kEpoch && (is_trainers || !counts_saves));
      summary.step = is_step ? numbering->number : optimizer_step(saved);
    } else if (!saved.rows.empty()) {
      summary.path = saved.rows[0]->file;  // the worst, since its folder may hold any number of models
    }
    summary.trouble = trouble_in(saved, errors);
    if (summary.trouble.empty() && numbered.size() > 1 && &saved == &numbered.back()) {
      const Saved& before = numbered[numbered.size() - 2];
      if (const std::string missing = what_is_missing(saved, before); !missing.empty()) {
        summary.trouble =
            fmt::format("{}: it was not written whole: it has nothing like the {} of the one before",
                        summary.path, missing);
      }
    }
    summary.state = summary.bad_tensors > 0   ? SavedCheckpoint::kNonFinite
                    : summary.trouble.empty() ? SavedCheckpoint::kFinite
                                              : SavedCheckpoint::kUnread;
  }
}

bool may_concern_weights(std::string_view note) {
  const std::string file = fs::path(note.substr(0, note.find(": "))).filename();
  return !mentions(file, {"rng", "random", "args", "config", "tokenizer", "vocab", "sampler", "scheduler"});
}

bool is_optimizer_state(const fs::path& file, std::string_view key) {
  return mentions(file.filename().native(), {"optimizer", "optim"}) ||
         mentions(key.substr(0, key.find('.')), {"optimizer", "optimizers", "optim", "opt"}) ||
         key.find(".exp_avg") != std::string_view::npos || key.ends_with(".momentum_buffer");
}

std::string identity_of(const fs::path& file, std::string_view key) {
  return without_digits(file.filename()).append("/").append(key);
}

}  // namespace whynan::post_mortem
