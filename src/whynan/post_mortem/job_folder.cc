#include "whynan/post_mortem/job_folder.h"

#include <fmt/core.h>

#include <charconv>
#include <cstring>
#include <map>
#include <set>

#include "whynan/base/words.h"
#include "whynan/formats/weights/weights.h"
#include "whynan/trace/run_folder.h"

namespace whynan::post_mortem {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";

std::optional<Numbering::Unit> unit_after(std::string_view word, bool is_separated) {
  if (is_one_of(word, {"step", "steps", "globalstep", "iter", "iters", "iteration", "update", "updates"}))
    return Numbering::kStep;
  if (is_one_of(word, {"epoch", "epochs", "ep"})) return Numbering::kEpoch;
  if (is_one_of(word, {"checkpoint", "ckpt", "chkpt", "snapshot"})) return Numbering::kSave;
  if (is_one_of(word, {"model", "weights", "optimizer", "optim"})) return Numbering::kModel;
  const bool counts_parts = is_one_of(word, {"rank", "shard", "part", "layer", "seed", "fold", "version",
                                             "of", "state", "states", "consolidated", "data"});
  return is_separated && !counts_parts ? std::optional(Numbering::kUnknown) : std::nullopt;
}

std::optional<Numbering> numbering_of(const fs::path& path) {
  // A cache names its files and folders by their hashes, whose digits count nothing.
  constexpr size_t kShortestHash = 32;
  const std::string stem = path.stem();
  if (stem.size() >= kShortestHash && stem.find_first_not_of("0123456789abcdef") == std::string::npos)
    return std::nullopt;
  const std::string name = lowered(path.filename());
  std::optional<Numbering> best;
  for (size_t end = 0, start = 0; (start = name.find_first_of(kDigits, end)) != std::string::npos;) {
    end = std::min(name.find_first_not_of(kDigits, start), name.size());
    int64_t number = 0;
    if (std::from_chars(&name[start], &name[end], number).ec != std::errc()) continue;
    std::string_view before = std::string_view(name).substr(0, start);
    const std::string_view after = std::string_view(name).substr(end);
    if (after.starts_with("-of-")) continue;
    const bool is_separated = before.find_last_of("-_=.") + 1 == before.size() && !before.empty();
    before.remove_suffix(is_separated ? 1 : 0);
    const std::string_view word = before.substr(before.find_last_not_of(kLetters) + 1);
    std::optional<Numbering::Unit> unit =
        unit_after(word, is_separated && (!word.empty() || name[start - 1] == '_'));
    if (start == 0 && (after.empty() || after[0] == '.')) unit = Numbering::kModel;
    if (after.starts_with("_steps") || after.starts_with("steps")) unit = Numbering::kStep;
    const bool is_fraction =
        after.size() > 1 && after[0] == '.' && kDigits.find(after[1]) != std::string::npos;
    if (unit == Numbering::kUnknown && is_fraction) continue;
    if (unit && (!best || *unit > best->unit)) best = {*unit, number};
  }
  return best;
}

bool is_in_natural_order(const fs::path& a, const fs::path& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

bool is_a_folder(const fs::path& path) {
  std::error_code missing;
  return fs::is_directory(path, missing);
}

bool is_event_file(const fs::path& path) {
  return path.filename().native().find("tfevents") != std::string::npos;
}

// A run's checkpoints often have a folder to themselves, beside its logs.
fs::path home_of(const fs::path& folder) {
  const bool is_store = is_one_of(lowered(folder.filename()), {"checkpoints", "checkpoint", "ckpts", "ckpt",
                                                               "weights", "models", "saves", "snapshots"});
  return is_store ? folder.parent_path() : folder;
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

class RunFinder {
 public:
  JobFolder find(std::span<const fs::path> paths) && {
    std::map<fs::path, std::vector<fs::path>> by_folder;
    for (const fs::path& given : paths) {
      const fs::path path = given.has_filename() ? given : given.parent_path();
      by_folder[path.parent_path()].push_back(path);
    }
    for (const auto& [folder, entries] : by_folder) visit(folder, entries);

    for (auto& [key, numbered] : series_) {
      RunFiles run{.home = home_of(key.first)};
      for (auto& [number, checkpoint] : numbered) run.checkpoints.push_back(std::move(checkpoint));
      job_.runs.push_back(std::move(run));
    }
    for (const CheckpointFiles& files : unnumbered_)
      give(files.path, [&](RunFiles& run) { run.checkpoints.push_back(files); });
    for (const fs::path& file : states_)
      give(file.parent_path(), [&](RunFiles& run) { run.trainer_states.push_back(file); });
    std::ranges::stable_sort(events_, is_in_natural_order, &fs::path::filename);
    for (const fs::path& file : events_)
      give(file.parent_path(), [&](RunFiles& run) { run.event_files.push_back(file); });
    std::ranges::stable_sort(job_.runs, is_in_natural_order, &RunFiles::home);
    return std::move(job_);
  }

 private:
  // Hidden ones belong to Git or to a cache, and a reproducer's tensors are bad on purpose.
  std::vector<fs::path> entries_of(const fs::path& folder) try {
    std::vector<fs::path> entries;
    if (!seen_.insert(fs::canonical(folder)).second) return entries;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with('.') && !(name.starts_with("repro-") && holds_trace(folder)))
        entries.push_back(entry);
    }
    std::ranges::sort(entries, is_in_natural_order);
    return entries;
  } catch (const fs::filesystem_error& error) {
    job_.errors.push_back(fmt::format("{}: cannot be read: {}", folder.string(), error.code().message()));
    return {};
  }

  // A run's own folder may have a number too, as in steps_1000/checkpoint-500.
  static bool is_one_checkpoint(const fs::path& folder, const Numbering& own) {
    if (own.unit == Numbering::kUnknown) return false;
    std::error_code error;
    for (fs::recursive_directory_iterator entry(folder, error); !error && entry != end(entry);
         entry.increment(error)) {
      const std::optional<Numbering> inner = numbering_of(*entry);
      if (!inner || inner->unit < Numbering::kSave || inner->number == own.number || is_event_file(*entry))
        continue;
      // DeepSpeed and accelerate put these in a checkpoint.
      const std::string name = entry->path().filename();
      const bool is_part = name.starts_with("custom_checkpoint") ||
                           (own.unit >= Numbering::kSave && name.starts_with("global_step"));
      if (!is_part) return false;
    }
    // One that is empty was being written; a mere number with no weights in it is something else.
    return own.unit >= Numbering::kSave || weights::holds_weights(folder);
  }

  CheckpointFiles& place_of(const fs::path& path, const Numbering& numbering, bool is_folder) {
    // Files of one step, such as model_5.pt and optimizer_5.pt, are one checkpoint.
    auto& numbered = series_[{path.parent_path(), numbering.unit == Numbering::kEpoch}];
    CheckpointFiles& checkpoint = numbered[{numbering.number, is_folder ? path : fs::path()}];
    const bool is_main =
        !mentions(path.filename().native(), {"optimizer", "optim", "ema", "scheduler", "data"});
    if (checkpoint.path.empty() || (is_main && main_.insert(&checkpoint).second)) {
      checkpoint.path = path;
      checkpoint.numbering = numbering;
      if (is_main) main_.insert(&checkpoint);
    }
    return checkpoint;
  }

  void visit(const fs::path& folder, const std::vector<fs::path>& entries) {
    CheckpointFiles rest{.path = folder};
    std::vector<std::pair<fs::path, Numbering>> numbered;
    const bool has_shards = std::ranges::any_of(
        entries, [](const fs::path& entry) { return entry.native().ends_with(".index.json"); });
    for (const fs::path& entry : entries) {
      std::optional<Numbering> numbering = numbering_of(entry);
      if (has_shards && numbering && numbering->unit < Numbering::kSave && !is_a_folder(entry))
        numbering.reset();
      if (is_a_folder(entry)) {
        if (numbering && is_one_checkpoint(entry, *numbering)) {
          place_of(entry, *numbering, true);
          add_logs_in(entry);
        } else {
          visit(entry, entries_of(entry));
        }
      } else if (is_event_file(entry)) {
        events_.push_back(entry);
      } else if (entry.filename() == kTrainerState) {
        states_.push_back(entry);
      } else if (weights::holds_weights(entry)) {
        numbering ? void(numbered.emplace_back(entry, *numbering)) : rest.files.push_back(entry);
      }
    }
    // A number after any other word counts only among others of its kind, and with no surer ones.
    const bool has_surer =
        std::ranges::any_of(numbered, [](const auto& file) { return file.second.unit > 0; });
    const auto is_sure_of = [&](int64_t number) {
      return std::ranges::any_of(
          numbered, [&](const auto& file) { return file.second.unit > 0 && file.second.number == number; });
    };
    for (const auto& [file, numbering] : numbered) {
      const bool counts =
          numbering.unit > 0 || (has_surer ? is_sure_of(numbering.number) : numbered.size() > 1);
      (counts ? place_of(file, numbering, false) : rest).files.push_back(file);
    }
    if (!rest.files.empty()) unnumbered_.push_back(std::move(rest));
  }

  void add_logs_in(const fs::path& checkpoint) {
    for (const fs::path& entry : entries_of(checkpoint)) {
      is_a_folder(entry) ? add_logs_in(entry) : is_event_file(entry) ? events_.push_back(entry) : void();
    }
  }

  // To the innermost runs that hold the folder; else to the only run, unless that has logs of its own; else
  // to a new one.
  template <class Add>
  void give(const fs::path& folder, Add add) {
    std::optional<size_t> innermost;
    for (const RunFiles& run : job_.runs) {
      if (lies_in(folder, run.home)) innermost = std::max(innermost.value_or(0), run.home.native().size());
    }
    for (RunFiles& run : job_.runs) {
      if (run.home.native().size() == innermost && lies_in(folder, run.home)) add(run);
    }
    if (innermost) return;
    const auto is_its_own = [&](const fs::path& log) { return lies_in(log, job_.runs[0].home); };
    if (job_.runs.size() != 1 || std::ranges::any_of(events_, is_its_own))
      job_.runs.push_back({.home = home_of(folder)});
    add(job_.runs.back());
  }

  JobFolder job_;
  // By folder, and by whether they count epochs.
  std::map<std::pair<fs::path, bool>, std::map<std::pair<int64_t, fs::path>, CheckpointFiles>> series_;
  std::set<const CheckpointFiles*> main_;  // those that are named after their weights
  std::vector<CheckpointFiles> unnumbered_;
  std::vector<fs::path> events_;
  std::vector<fs::path> states_;
  std::set<fs::path> seen_;
};

}  // namespace

JobFolder find_runs(std::span<const fs::path> paths) { return RunFinder().find(paths); }

}  // namespace whynan::post_mortem
