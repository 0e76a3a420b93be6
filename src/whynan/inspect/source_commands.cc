#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"
#include "whynan/inspect/commands.h"

namespace whynan::inspect {
namespace {

using fmt::format;

struct SourceUse {
  bool is_library = false;
  std::map<int64_t, std::vector<NodeId>> born;  // a node is on the innermost line that its stack has here
  std::map<int64_t, std::string> recorded;
};
using Sources = std::map<std::string, SourceUse>;

Sources sources_of(const Recording& recording, const Request& request) {
  const Pattern names(request.selection.name_pattern);
  Sources sources;
  for (NodeId id = 0; id < recording.graph().size(); ++id) {
    const Node& node = recording.graph()[id];
    if (node.stack == nullptr) continue;
    const bool is_wanted = names.matches(node.name);
    std::set<const SourceUse*> met;
    for (const Frame& frame : node.stack->frames) {
      SourceUse& use = sources[frame.file];
      use.is_library = frame.library;
      if (!frame.source.empty()) use.recorded.try_emplace(frame.line, frame.source);
      if (is_wanted && met.insert(&use).second) use.born[frame.line].push_back(id);
    }
  }
  if (sources.empty())
    throw Error(recording.kind() == "tfdbg1" ? "a tfdbg v1 dump holds no stacks or source"
                                             : "no stack was recorded");
  return sources;
}

// By its path or an end of it. The user's own file goes before a library's of the same name.
const Sources::value_type& source_named(const Sources& sources, const std::string& name) {
  if (const auto exact = sources.find(name); exact != sources.end()) return *exact;
  const std::string end = "/" + std::filesystem::path(name).lexically_normal().string();
  for (const bool is_library : {false, true}) {
    const Sources::value_type* found = nullptr;
    for (const auto& source : sources) {
      if (source.second.is_library != is_library || !source.first.ends_with(end)) continue;
      if (found != nullptr) throw Error(format("\"{}\" may be {} or {}", name, found->first, source.first));
      found = &source;
    }
    if (found != nullptr) return *found;
  }
  throw Error(format("no op was born in a file named \"{}\"; ls lists the files", name));
}

void print_ops(const NodeGraph& graph, std::vector<NodeId> nodes, const Tallies& tallies, int64_t most,
               Page& page) {
  const auto tally_of = [&](NodeId id) -> const Tally& { return tallies.at({id, kAnySlot}); };
  const int64_t total = std::ssize(nodes);
  if (most > 0 && total > most) {
    // The ops that went wrong are the last to be left out.
    std::stable_partition(nodes.begin(), nodes.end(), [&](NodeId id) { return tally_of(id).bad > 0; });
    nodes.resize(most);
  }
  for (const NodeId id : nodes)
    page.add(format("{:7}> {}  ", "", graph[id].name))
        .add(tally_of(id).text(), tally_of(id).bad > 0)
        .end_line();
  if (total > std::ssize(nodes)) page.line(format("{:7}> and {} more; -m 0 shows all", "", total - most));
}

}  // namespace

void list_source(Recording& recording, const Request& request, Page& page) {
  const Pattern paths(request.path_pattern);
  const Sources sources = sources_of(recording, request);
  Table table(page, {"nodes", "lines", "kind", "file"});
  int64_t found = 0;
  for (const bool is_library : {false, true}) {
    for (const auto& [path, use] : sources) {
      if (use.is_library != is_library || use.born.empty() || !paths.matches(path)) continue;
      int64_t nodes = 0;
      for (const auto& [line, born] : use.born) nodes += std::ssize(born);
      if (request.has_room_for(++found))
        table.add({grouped(nodes), grouped(std::ssize(use.born)), is_library ? "library" : "own", path});
    }
  }
  table.flush();
  page.line(count_of_listing(request, found, "file"));
}

void print_source(Recording& recording, const Request& request, Page& page) {
  const Sources sources = sources_of(recording, request);
  const auto& [path, use] = source_named(sources, request.subject);
  const std::vector<std::string> whole = recording.source(path, use.recorded);
  std::map<int64_t, std::string_view> lines(use.recorded.begin(), use.recorded.end());
  for (int64_t index = 0; index < std::ssize(whole); ++index) lines[index + 1] = whole[index];
  Tallies tallies;
  for (const auto& [line, born] : use.born) {
    lines.try_emplace(line);
    for (const NodeId id : born) tallies.try_emplace({id, kAnySlot});
  }
  const auto first = lines.lower_bound(request.first_line);
  if (first == lines.end())
    throw Error(format("{}: nothing is known from line {} on", path, request.first_line));
  fill_tallies(recording, request.selection.step, tallies);

  page.line(path + (whole.empty() ? "  (its text is not to be had; these lines were recorded)" : ""));
  int64_t shown = 0;
  for (auto line = first; line != lines.end(); ++line) {
    const auto& [number, text] = *line;
    if (!request.has_room_for(++shown))
      return page.line(
          format("{} shown; -b {} goes on, and --limit 0 shows all", counted(request.limit, "line"), number));
    page.line(format("{:5}  {}", number, text.substr(0, text.find_last_not_of("\r\n") + 1)));
    if (const auto born = use.born.find(number); born != use.born.end())
      print_ops(recording.graph(), born->second, tallies, request.ops_per_line, page);
  }
}

}  // namespace whynan::inspect
