#include <fmt/core.h>

#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"
#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/health/scan.h"
#include "whynan/inspect/array_text.h"
#include "whynan/inspect/commands.h"

namespace whynan::inspect {
namespace {

using fmt::format;

std::string text_of(std::optional<int64_t> number) { return number ? std::to_string(*number) : ""; }

Selection selection_named(const Request& request) {
  Selection selection = request.selection;
  const tf::TensorName name = tf::parse_tensor_name(request.subject);
  selection.node = name.node;
  if (name.node != request.subject) selection.slot = name.slot;
  return selection;
}

// Of several debug ops on one tensor, those that keep its elements are meant.
int64_t choose_record(Recording& recording, const Request& request) {
  Selector selector(recording, selection_named(request));
  std::vector<int64_t> summaries;
  std::vector<int64_t> with_elements;
  recording.stream(
      [&](const Entry& entry) {
        if (selector.admits(entry)) (entry.has_elements ? with_elements : summaries).push_back(entry.number);
        return Want::kSkip;
      },
      {});
  const std::vector<int64_t>& numbers = with_elements.empty() ? summaries : with_elements;
  const int64_t count = std::ssize(numbers);
  if (count == 0) throw Error(format("{}: no such tensor was recorded", request.subject));
  const int64_t nth = request.nth.value_or(0);
  if ((count > 1 && !request.nth) || nth >= count || nth < -count) {
    throw Error(format("{} has {}{}: choose with -n 0 to {}, with --step, or by a #number from lt",
                       request.subject, counted(count, "record"),
                       with_elements.empty() ? ", none with elements" : "", count - 1));
  }
  return numbers[nth < 0 ? nth + count : nth];
}

void print_heading(const Node& node, const Entry& entry, const Summary& summary, Page& page) {
  page.add(format("#{}  {}:{}  {}", entry.number, node.name, entry.slot, type_text(summary)));
  if (entry.step) page.add(format("  step {}", *entry.step));
  for (const std::string& part : {std::string(entry.debug_op), place_of(node)}) {
    if (!part.empty()) page.add("  " + part);
  }
  page.end_line();
  page.add(health_pill(summary), summary.has_inf_or_nan == true).end_line();
}

void print_elements(const Contents& contents, const Request& request, Page& page) {
  const Slice slice = slice_of(*contents.stored, request.slice);
  Summary summary = contents.summary;
  if (!request.slice.empty() && contents.stored->has_numbers()) {
    summary = summary_of(tfdbg::Reading{slice.dtype, slice.shape, summarize(slice.view())});
    page.add(format("[{}]  {}  ", request.slice, type_text(summary)));
    page.add(health_pill(summary), summary.has_inf_or_nan == true).end_line();
  }
  print_array(page, slice, request.whole);
  if (summary.has_inf_or_nan == true && !slice.shape.empty())
    page.line("bad elements: " + bad_elements_text(slice));
}

}  // namespace

void list_tensors(Recording& recording, const Request& request, Page& page) {
  Selector selector(recording, request.selection);
  Table table(page, {"#", "run", "step", "tensor", "op", "debug op", "source", "type", "health"});
  int64_t found = 0;
  int64_t undecided = 0;
  bool knows_steps = false;
  std::optional<int64_t> next;  // the first that was left out
  const auto count = [&](const Entry& entry) {
    if (!request.has_room_for(++found) && !next) next = entry.number;
  };
  recording.stream(
      [&](const Entry& entry) {
        knows_steps = knows_steps || entry.step;
        if (!selector.admits(entry)) return Want::kSkip;
        if (selector.has_filter() || request.has_room_for(found + 1)) return Want::kRead;
        count(entry);
        return Want::kSkip;
      },
      [&](const Entry& entry, const Contents& contents) {
        const std::optional<bool> passes = selector.passes_filter(contents.summary);
        undecided += passes ? 0 : 1;
        if (passes != true) return;
        count(entry);
        if (next) return;
        const Node& node = recording.graph()[entry.node];
        table.add({format("#{}", entry.number), text_of(entry.run), text_of(entry.step),
                   format("{}:{}", node.name, entry.slot), recording.kind() == "trace" ? "" : node.op,
                   std::string(entry.debug_op), place_of(node), type_text(contents.summary),
                   health_pill(contents.summary)},
                  contents.summary.has_inf_or_nan == true);
      });
  if (request.selection.step && !knows_steps) throw Error("--step: no tensor here has a known step");
  table.flush();
  page.line(count_of_listing(request, found, "tensor") +
            (next ? format(", and --from {} the next", *next) : ""));
  if (undecided > 0)
    page.line(
        format("{} could not be judged by {}", counted(undecided, "other tensor"), request.selection.filter));
}

void print_tensor(Recording& recording, const Request& request, Page& page) {
  const int64_t number =
      request.subject.starts_with('#') ? number_named(request.subject) : choose_record(recording, request);
  read_tensor(recording, number, [&](const Entry& entry, const Contents& contents) {
    if (!contents.damage.empty()) throw Error(contents.damage);
    print_heading(recording.graph()[entry.node], entry, contents.summary, page);
    if (entry.has_elements && contents.summary.note.empty()) return print_elements(contents, request, page);
    const std::string lack = "no values to show: " +
                             (entry.has_elements ? contents.summary.note : recording.why_no_elements(entry));
    if (request.whole || !request.slice.empty()) throw Error(lack);
    page.line(lack);
  });
}

}  // namespace whynan::inspect
