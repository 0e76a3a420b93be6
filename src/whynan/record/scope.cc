#include "whynan/record/scope.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "whynan/lineage/lineage.h"
#include "whynan/record/tracked_storage.h"

namespace whynan {
namespace {

std::string shortened(const std::string& text) {
  constexpr size_t kLongest = 80;
  return text.size() <= kLongest ? text : fmt::format("{:.{}}…", text, kLongest);
}

bool is_sink_or_test(const OpCall& call, const SiteHints& hints) {
  using namespace op_flag;
  if (call.op.is(kEscapes | kDecides | kTests | kReplaces)) return true;
  if (call.op.is(kCompares))  // by a library that checks its arguments, or as x != x
    return hints.validates || (call.inputs.size() == 2 && call.inputs[0].storage == call.inputs[1].storage);
  // A copy in place has its target first.
  const std::span<Operand> results = call.outputs.empty() ? call.inputs : call.outputs;
  return call.op.is(kCasts) && !results.empty() && !is_inexact(results[0].view.dtype);
}

bool may_have_origins(const Operand& input) {
  if (input.storage == nullptr) return !std::isfinite(load_at(input.view, 0));
  const TrackedStorage& storage = tracked(input);
  return !input.is_on_device() && (storage.has_origins() || storage.late || !storage.receipts.empty());
}

// A storage has one past, so the rest of it would be taken for the work of this op.
bool writes_beside_other_values(const Operand& target) {
  const TrackedStorage& storage = tracked(target);
  const bool is_plain = storage.scanned || storage.arrival_kind == BirthKind::kUnchecked;
  return !target.covers_storage() && (!is_plain || storage.has_origins() || storage.late);
}

}  // namespace

Scope::Scope(Filters filters)
    : filters_(std::move(filters)), process_(getpid()), matched_(filters_.modules.size()) {
  std::vector<std::string> parts;
  const auto add = [&](std::string_view name, const std::string& text) {
    if (!text.empty()) parts.push_back(fmt::format("{} {}", name, shortened(text)));
  };
  add("steps", filters_.steps.is_all() ? "" : filters_.steps.text());
  add("modules", fmt::format("{}", fmt::join(filters_.modules, ",")));
  add("skip-modules", fmt::format("{}", fmt::join(filters_.skip_modules, ",")));
  gap_ = fmt::format("ops that the filters left out ({})", fmt::join(parts, ", "));
}

bool Scope::has_module(const std::string& path) {
  if (example_.empty()) example_ = path;
  bool is_chosen = filters_.modules.empty();
  for (size_t index = 0; index < filters_.modules.size(); ++index) {
    if (covers_module(filters_.modules[index], path)) matched_[index] = is_chosen = true;
  }
  return is_chosen && std::none_of(filters_.skip_modules.begin(), filters_.skip_modules.end(),
                                   [&](const std::string& pattern) { return covers_module(pattern, path); });
}

bool Scope::has_module_of(uint32_t stack, const SiteTable& sites) {
  if (stack >= by_stack_.size()) by_stack_.resize(size_t{stack} + 1);
  std::optional<bool>& known = by_stack_[stack];
  if (!known) known = has_module(sites.stack(stack).name);
  return *known;
}

bool Scope::has_met_a_module() const {
  return matched_.empty() || std::find(matched_.begin(), matched_.end(), true) != matched_.end();
}

std::vector<std::string> Scope::misses(int64_t last_step, bool trains) const {
  std::vector<std::string> lines;
  // A helper, such as a data loader's worker, is not what the filters are for.
  if (getpid() != process_ || (example_.empty() && !trains)) return lines;
  if (!has_met_a_step_) {
    lines.push_back(fmt::format("steps {}: no op ran in them, and the count ended at {}",
                                shortened(filters_.steps.text()), last_step));
  }
  for (size_t index = 0; index < matched_.size() && !has_nameless_ops_; ++index) {
    if (matched_[index]) continue;
    const std::string hint =
        example_.empty() ? "" : fmt::format(" (one that did is {})", shortened(example_));
    lines.push_back(
        fmt::format("modules {}: no such module ran{}", shortened(filters_.modules[index]), hint));
  }
  return lines;
}

bool must_follow(const OpCall& call, const SiteHints& hints, bool follows_origins) {
  if (Lineage::skips_check(call.op) || call.exchange != nullptr || is_sink_or_test(call, hints)) return true;
  if (!follows_origins) return false;
  const auto matters_as_input = [](const Operand& input) {
    return may_have_origins(input) || (input.written && input.storage != nullptr &&
                                       (input.storage->weight || writes_beside_other_values(input)));
  };
  return std::any_of(call.inputs.begin(), call.inputs.end(), matters_as_input) ||
         std::any_of(call.outputs.begin(), call.outputs.end(), writes_beside_other_values);
}

void mark_unchecked(const Operand& output, const Moment& now) {
  TrackedStorage& storage = tracked(output);
  ++storage.id.version;
  storage.producer = now.site;
  storage.largest = 0;
  storage.scanned = false;
  storage.arrival_kind = BirthKind::kUnchecked;
  storage.arrival = now;
  storage.taint.reset();
  storage.decided_by.reset();
  storage.compared.reset();
  storage.receipts.clear();
  storage.late.reset();
  storage.outlook = {.replayed = storage.outlook.replayed};
}

}  // namespace whynan
