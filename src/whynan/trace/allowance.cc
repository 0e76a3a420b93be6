#include "whynan/trace/allowance.h"

#include <algorithm>
#include <map>

#include "whynan/base/error.h"
#include "whynan/base/record_file.h"
#include "whynan/trace/codec.h"
#include "whynan/trace/journal.h"
#include "whynan/trace/presence.h"
#include "whynan/trace/run_folder.h"
#include "whynan/trace/sinks.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

// The files of one process.
struct Holding {
  std::map<fs::path, size_t> segments;
  size_t event_bytes = 0;
  size_t journal_bytes = 0;
  fs::file_time_type last_write;
  bool has_presence = false;
  bool is_running = false;
};

struct Survey {
  std::map<std::string, Holding> holdings;
  size_t bytes = 0;  // of the whole folder
};

Survey survey_of(const fs::path& folder) {
  Survey survey;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    const fs::path& path = entry->path();
    const size_t bytes = bytes_under(path);
    survey.bytes += bytes;
    if (path.extension() == ".events") {
      Holding& holding = survey.holdings[path.stem().stem()];
      holding.segments[path] = bytes;
      holding.event_bytes += bytes;
    } else if (std::error_code gone; path.extension() == ".journal") {
      survey.holdings[path.stem()].journal_bytes = bytes;
      survey.holdings[path.stem()].last_write = fs::last_write_time(path, gone);
    } else if (path.extension() == kPresenceSuffix) {
      survey.holdings[path.stem()].has_presence = true;
    }
  }
  for (auto& [key, holding] : survey.holdings)
    holding.is_running = holding.has_presence && is_present(folder, key);
  return survey;
}

// Returns whether nothing but a torn end was left unread.
bool read_without_stacks(const fs::path& path, const RecordHandler& handle) {
  RecordFile file(path);
  const auto decode = [&](std::string_view block) {
    decode_block(block, handle, [](uint32_t) { return false; });
  };
  while (file.next(decode)) continue;
  return !file.damage() || file.damage()->torn;
}

// Removes files of ended processes. Whoever succeeds in removing one counts what it held.
class Reaper {
 public:
  Reaper(const fs::path& folder, Survey& survey, Thinned& thinned)
      : folder_(folder), survey_(survey), thinned_(thinned) {
    for (auto& entry : survey.holdings) {
      // Without a journal it may be starting, or not be ours.
      if (entry.second.is_running || entry.second.journal_bytes == 0) continue;
      ended_.push_back(&entry);
      event_bytes_ += entry.second.event_bytes;
      journal_bytes_ += entry.second.journal_bytes;
    }
    std::sort(ended_.begin(), ended_.end(),
              [](auto* a, auto* b) { return a->second.last_write < b->second.last_write; });
  }

  // The oldest go first, and those of a process that met harm last.
  void trim_events(size_t room, size_t needed) {
    room = std::max(room, event_bytes_ - std::min(event_bytes_, needed));
    for (const bool spares_harm : {true, false}) {
      for (auto* entry : ended_) {
        Holding& holding = entry->second;
        if (event_bytes_ <= room) return;
        if (holding.segments.empty() ||
            (spares_harm && std::ranges::any_of(journal_of(entry->first).sinks, may_be_harm)))
          continue;
        while (event_bytes_ > room && !holding.segments.empty()) remove_first_segment(holding);
      }
    }
  }

  // A data loader may fork new workers for every epoch. Those that met nothing add only their counts.
  void trim_journals(size_t room) {
    for (auto* entry : ended_) {
      auto& [key, holding] = *entry;
      if (journal_bytes_ <= room) return;
      const Journal journal = journal_of(key);
      const Progress& progress = journal.progress;
      if (!journal.process.forked || journal.process.ranks > 0 || progress.trains ||
          !journal.births.empty() || !journal.alerts.empty() || !progress.gaps.empty())
        continue;
      while (!holding.segments.empty()) remove_first_segment(holding);
      journal_bytes_ -= holding.journal_bytes;
      survey_.bytes -= holding.journal_bytes;
      std::error_code error;
      if (!fs::remove(folder_ / (key + ".journal"), error)) continue;
      thinned_.ops += progress.ops;
      thinned_.events += progress.thinned_events;
      for (const std::string_view suffix : {kPresenceSuffix, kDraftSuffix})
        fs::remove(folder_ / (key + std::string(suffix)), error);
    }
  }

 private:
  [[nodiscard]] Journal journal_of(const std::string& key) const {
    Journal journal;
    const RecordHandler add = [&](std::string_view, Record&& record) { journal.add(std::move(record)); };
    if (!read_without_stacks(folder_ / (key + ".journal"), add)) journal.progress.gaps.push_back({"damage"});
    return journal;
  }

  void remove_first_segment(Holding& holding) {
    const auto segment = holding.segments.extract(holding.segments.begin());
    int64_t events = 0;
    read_without_stacks(segment.key(), [&](std::string_view, Record&& record) {
      events += std::holds_alternative<Event>(record) ? 1 : 0;
    });
    if (std::error_code error; fs::remove(segment.key(), error)) thinned_.events += events;
    for (size_t* total : {&holding.event_bytes, &event_bytes_, &survey_.bytes}) *total -= segment.mapped();
  }

  const fs::path& folder_;
  Survey& survey_;
  Thinned& thinned_;
  std::vector<std::pair<const std::string, Holding>*> ended_;
  size_t event_bytes_ = 0;
  size_t journal_bytes_ = 0;
};

size_t less(size_t bytes, size_t taken) { return bytes - std::min(bytes, taken); }

}  // namespace

size_t bytes_under(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (fs::is_regular_file(status)) {
    const size_t bytes = fs::file_size(path, error);
    return error ? 0 : bytes;
  }
  size_t bytes = 0;
  if (!fs::is_directory(status)) return 0;
  for (fs::directory_iterator entry(path, error), end; !error && entry != end; entry.increment(error))
    bytes += bytes_under(entry->path());
  return bytes;
}

Allowance claim_allowance(const fs::path& folder, const std::string& process, size_t cap, Thinned& thinned) {
  // The rest is for the segments that are being written and rewritten.
  const size_t usable = cap / 5 * 4;
  Survey survey = survey_of(folder);
  Holding& own = survey.holdings[process];
  own.is_running = true;
  if (const size_t needed = less(survey.bytes + cap / 8, usable); needed > 0) {
    Reaper reaper(folder, survey, thinned);
    reaper.trim_journals(cap / 8);
    reaper.trim_events(cap / 4, needed);
  }

  std::vector<size_t> others;
  size_t fixed = survey.bytes - own.event_bytes;
  const size_t vacant = less(usable + cap / 20, fixed);
  for (const auto& [key, holding] : survey.holdings) {
    if (&holding == &own || !holding.is_running || holding.segments.empty()) continue;
    others.push_back(holding.event_bytes);
    fixed -= holding.event_bytes;
  }
  // Equal shares, but what a small writer leaves goes to the rest.
  std::sort(others.begin(), others.end());
  const size_t writers = others.size() + 1;
  size_t room = less(usable, fixed);
  size_t sharers = writers;
  for (const size_t bytes : others) {
    if (bytes >= room / sharers) break;
    room -= bytes;
    --sharers;
  }
  // A share is not to be had until its last holder has given it up. The latest steps are kept in any case.
  return {std::max(std::min(room / sharers, vacant), cap / 32 / writers), writers};
}

}  // namespace whynan
