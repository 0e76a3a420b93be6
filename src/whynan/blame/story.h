#pragma once

#include "whynan/blame/causes.h"
#include "whynan/trace/reader.h"

namespace whynan {

Stop stop_at(const Stack& stack, std::string text);

// The finding for a case. `worst` is the most severe sink that the same birth reached.
Finding tell(const Case& found, const Sink& worst, Severity severity);

// The script that a process wrote for a birth, or else the note that says why it has none. Empty if neither
// is there.
std::string reproducer_of(const Trace& trace, const std::string& process, const Birth& birth);

// How grave a kind of sink is, for choosing `worst`.
int sink_rank(SinkKind kind);

// The file beside a reproducer that lists the guilty rows, with a line for each after its header.
inline constexpr const char* kRowsFile = "rows.csv";
void add_rows(Finding& finding);

}  // namespace whynan
