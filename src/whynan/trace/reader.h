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
};

// Reads the journals of a folder, each up to its first damage, and then the spill file if there is one.
// Throws Error if there is no trace, or one of a newer format.
Trace read_trace(const std::filesystem::path& folder, const std::filesystem::path& spill = {});

// Streams one process's Event records in order, until `handle` returns false.
void read_events(Trace& trace, const std::string& process, const std::function<bool(const Record&)>& handle);
// Streams the events of a stored or imported trace, one process after another.
void read_all_events(Trace& trace, const EventHandler& handle);

}  // namespace whynan
