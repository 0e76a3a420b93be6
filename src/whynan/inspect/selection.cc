#include "whynan/inspect/selection.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <charconv>

#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"

namespace whynan::inspect {
namespace {

using Filter = std::optional<bool> (*)(const Summary&);

Filter filter_named(std::string_view name) {
  if (name.empty()) return nullptr;
  if (name == "has_inf_or_nan") return [](const Summary& summary) { return summary.has_inf_or_nan; };
  if (name == "has_nan") return [](const Summary& summary) { return summary.has_nan; };
  if (name == "has_inf") return [](const Summary& summary) { return summary.has_inf; };
  if (name == "unknown") return [](const Summary& summary) { return std::optional(!summary.has_inf_or_nan); };
  throw Error(
      fmt::format("no filter is named \"{}\"; there are has_inf_or_nan, has_nan, has_inf and unknown", name));
}

template <class T, class U>
bool fits(const std::optional<T>& wanted, const U& found) {
  return !wanted || wanted == found;
}

}  // namespace

Pattern::Pattern(const std::string& regex) : regex_(std::make_shared<RE2>(regex, RE2::Quiet)) {
  if (!regex_->ok()) throw Error(fmt::format("bad regex \"{}\": {}", regex, regex_->error()));
}

bool Pattern::matches(std::string_view text) const {
  return RE2::PartialMatch({text.data(), text.size()}, *regex_);
}

Selector::Selector(const Recording& recording, Selection selection)
    : graph_(recording.graph()),
      selection_(std::move(selection)),
      names_(selection_.name_pattern),
      ops_(selection_.op_pattern),
      excluded_(selection_.excluded_pattern),
      filter_(filter_named(selection_.filter)) {
  if (selection_.node) node_ = graph_.find(*selection_.node);
}

bool Selector::admits(const Entry& entry) {
  if (entry.number < selection_.first_number || !fits(node_, entry.node) ||
      !fits(selection_.slot, entry.slot) || !fits(selection_.step, entry.step) ||
      !fits(selection_.run, entry.run) ||
      (!selection_.debug_op.empty() && selection_.debug_op != entry.debug_op)) {
    return false;
  }
  admitted_nodes_.resize(graph_.size());  // a pass may meet nodes that nothing defined
  std::optional<bool>& admitted = admitted_nodes_[entry.node];
  if (!admitted) {
    const Node& node = graph_[entry.node];
    admitted = names_.matches(node.name) && ops_.matches(node.op) &&
               (selection_.excluded_pattern.empty() || !excluded_.matches(node.name));
  }
  return *admitted;
}

int64_t number_named(std::string_view subject) {
  int64_t number = 0;
  const char* end = subject.data() + subject.size();
  const auto [stop, error] = std::from_chars(subject.data() + 1, end, number);
  if (error != std::errc() || stop != end)
    throw Error(fmt::format("\"{}\" is not a tensor's number", subject));
  return number;
}

void read_tensor(Recording& recording, int64_t number, const Visitor& visit) {
  bool found = false;
  recording.stream(
      [&](const Entry& entry) {
        if (found) return Want::kStop;
        found = entry.number == number;
        return found ? Want::kRead : Want::kSkip;
      },
      visit);
  if (!found) throw Error(fmt::format("there is no tensor #{}", number));
}

void read_values(Recording& recording, const Selection& selection,
                 const std::function<void(const tf::Tensor&)>& use) {
  Selector selector(recording, selection);
  std::string lack = "no such tensor was recorded";
  bool found = false;
  recording.stream(
      [&](const Entry& entry) {
        if (!selector.admits(entry)) return Want::kSkip;
        if (entry.has_elements || !selection.debug_op.empty()) return Want::kRead;
        lack = recording.why_no_elements(entry);
        return Want::kSkip;
      },
      [&](const Entry&, const Contents& contents) {
        if (contents.stored == nullptr) throw Error(contents.damage);
        use(*contents.stored);
        found = true;
      });
  if (!found)
    throw Error(fmt::format("{}:{}: {}", selection.node.value_or(""), selection.slot.value_or(0), lack));
}

void Tally::add(const Entry& entry, const Summary& summary) {
  const bool is_bad = summary.has_inf_or_nan == true;
  if (records == 0 || (is_bad && bad == 0)) {
    shown_number = entry.number;
    shown_step = entry.step;
    shown = fmt::format("{} {}", type_text(summary), health_pill(summary));
  }
  ++records;
  bad += is_bad ? 1 : 0;
  unknown += summary.has_inf_or_nan ? 0 : 1;
}

std::string Tally::text() const {
  if (records == 0) return "not recorded";
  if (records == 1) return fmt::format("#{} {}", shown_number, shown);
  const std::string all = counted(records, "record");
  if (unknown == records) return "unknown in " + all;
  const std::string doubt = unknown > 0 ? fmt::format(", unknown in {}", grouped(unknown)) : "";
  if (bad == 0)
    return unknown == 0 ? "finite in " + all
                        : fmt::format("finite in {} of {}{}", grouped(records - unknown), all, doubt);
  return fmt::format("not finite in {} of {}{}, first #{}{}", grouped(bad), all, doubt, shown_number,
                     shown_step ? fmt::format(" at step {}", *shown_step) : "");
}

void fill_tallies(Recording& recording, std::optional<int64_t> step, Tallies& tallies) {
  recording.stream(
      [&](const Entry& entry) {
        const bool is_wanted = fits(step, entry.step) && (tallies.contains({entry.node, entry.slot}) ||
                                                          tallies.contains({entry.node, kAnySlot}));
        return is_wanted ? Want::kRead : Want::kSkip;
      },
      [&](const Entry& entry, const Contents& contents) {
        for (const int slot : {entry.slot, kAnySlot}) {
          if (const auto tally = tallies.find({entry.node, slot}); tally != tallies.end())
            tally->second.add(entry, contents.summary);
        }
      });
}

}  // namespace whynan::inspect
