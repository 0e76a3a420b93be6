// For bench/ranks.py: makes the trace of a large job from that of two ranks. Rank 1 becomes the last, and
// every other is a copy of rank 0. Prints the number of events.

#include <fmt/core.h>

#include <span>

#include "whynan/trace/reader.h"
#include "whynan/trace/writer.h"

namespace whynan {
namespace {

int64_t write_rank(Trace& model, const std::string& process, const Process& about, const char* out) {
  const Journal& journal = model.journals.at(process);
  TraceWriter writer(out, fmt::format("p{}", about.rank));
  writer.add(about);
  for (const auto& [id, stack] : journal.stacks) writer.add(stack);
  for (const auto& [id, site] : journal.sites) writer.add(site);
  writer.flush_journal();
  for (const auto& [id, birth] : journal.births) writer.add(birth);
  for (const Sink& sink : journal.sinks) writer.add(sink);
  writer.add(journal.progress);
  int64_t events = 0;
  read_events(model, process, [&](const Record& event) { return writer.add(event), ++events > 0; });
  writer.flush_events();
  writer.flush_journal();
  return events;
}

}  // namespace
}  // namespace whynan

int main(int count, char** given) try {
  const std::span words(given, static_cast<size_t>(count));
  if (words.size() != 4) throw std::invalid_argument("usage: many_ranks TRACE OUT RANKS");
  whynan::Trace model = whynan::read_trace(words[1]);
  const int64_t ranks = std::stoll(words[3]);
  std::filesystem::create_directories(words[2]);
  int64_t events = 0;
  for (const auto& [process, journal] : model.journals) {
    if (journal.process.ranks == 0) continue;
    const bool is_last = journal.process.rank == 1;
    for (int64_t rank = is_last ? ranks - 1 : 0; rank < (is_last ? ranks : ranks - 1); ++rank)
      events +=
          whynan::write_rank(model, process, {rank, rank, journal.process.level, false, ranks}, words[2]);
  }
  fmt::print("{}\n", events);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
