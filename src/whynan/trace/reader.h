#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "whynan/trace/journal.h"

namespace whynan {

// Returns whether to go on.
using EventHandler = std::function<bool(const Journal& journal, const Event& event)>;

struct Trace {
  std::filesystem::path folder;
  std::optional<Run> run;                   // absent for whynan.watch()
  std::map<std::string, Journal> journals;  // by process key
  std::vector<Gap> damage;                  // what could not be read, with file and offset
  // The events of an imported trace. The journal that it hands over is its own, and grows as it goes.
  std::function<void(const EventHandler&)> replay;
  bool is_abridged = false;                            // see read_abridged
  std::map<std::string, std::filesystem::path> homes;  // each process's folder, if not `folder`
  std::map<std::filesystem::path, std::vector<std::filesystem::path>>
      segments;  // of the folders listed so far
  bool is_running = false;
};

// Reads the journals of a folder, each up to its first damage.
// Throws Error if there is no trace, or one of a newer format.
Trace read_trace(const std::filesystem::path& folder);

// The same for one job whose processes wrote to several folders. It keeps only the sites and stacks that a
// verdict needs, since every rank repeats those of the whole model. `spill` is for a single folder.
Trace read_abridged(const std::vector<std::filesystem::path>& folders,
                    const std::filesystem::path& spill = {});
// A process's journal, with the sites and stacks that were left out of it.
Journal unabridged(const Trace& trace, const std::string& process);

// Streams one process's Event records in order, until `handle` returns false. Where some are missing, a
// Progress stands for them: `thinned_events` is their number, and `steps` the step of the last.
void read_events(Trace& trace, const std::string& process, const std::function<bool(const Record&)>& handle);
// Streams the events of a stored or imported trace, one process after another.
void read_all_events(Trace& trace, const EventHandler& handle);

}  // namespace whynan
