#include "whynan/graph/selection.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <array>

#include "whynan/base/error.h"

namespace whynan::graph {

void Filter::add(Field field, bool allows, const std::string& regex) {
  auto compiled = std::make_shared<RE2>(regex, RE2::Quiet);
  if (!compiled->ok())
    throw std::invalid_argument(fmt::format("the regex \"{}\" is bad: {}", regex, compiled->error()));
  rules_.push_back({field, allows, std::move(compiled)});
}

bool Filter::passes(std::string_view node, std::string_view full_name, std::string_view op,
                    std::string_view dtype) {
  std::array<bool, 3> is_restricted{};
  std::array<bool, 3> is_allowed{};
  bool is_denied = false;
  for (Rule& rule : rules_) {
    const auto starts = [&](std::string_view text) {
      return rule.regex->Match({text.data(), text.size()}, 0, text.size(), RE2::ANCHOR_START, nullptr, 0);
    };
    const bool matches = rule.field == kNode ? starts(node) || (full_name != node && starts(full_name))
                                             : starts(rule.field == kOp ? op : dtype);
    rule.has_matched = rule.has_matched || matches;
    is_restricted[rule.field] |= rule.allows;
    is_allowed[rule.field] |= rule.allows && matches;
    is_denied |= !rule.allows && matches;
  }
  return !is_denied && is_allowed == is_restricted;
}

std::vector<std::string> Filter::idle() const {
  std::vector<std::string> regexes;
  for (const Rule& rule : rules_) {
    if (rule.allows && !rule.has_matched) regexes.push_back(rule.regex->pattern());
  }
  return regexes;
}

Selection::Selection(std::vector<Watch> watches, Filter filter) : filter_(std::move(filter)) {
  for (Watch& watch : watches) {
    const bool is_wildcard = watch.node == "*";
    if (is_wildcard ? watch.slot != -1 : watch.slot < 0) {
      throw std::invalid_argument(
          fmt::format("the watch of {} has output_slot {}; -1 goes with \"*\", and only with it", watch.node,
                      watch.slot));
    }
    if (!is_wildcard) {
      std::pair key(watch.node, watch.slot);
      if (named_.contains(key)) leave_out("a later watch is of the same tensor");
      named_[std::move(key)] = {std::move(watch)};
    } else if (!wildcard_) {
      wildcard_ = std::move(watch);
    } else {
      wildcard_->ops.insert(wildcard_->ops.end(), watch.ops.begin(), watch.ops.end());
      wildcard_->urls.insert(wildcard_->urls.end(), watch.urls.begin(), watch.urls.end());
    }
  }
}

Selection::Choice Selection::choose(const Body& body, const Node& node, int32_t slot) {
  if (named_.empty() && filter_.is_empty()) return {wildcard_ ? &*wildcard_ : nullptr};
  const std::string full = full_name(body, node.name);
  auto found = named_.find({full, slot});
  if (found == named_.end() && body.role == Body::kFunction)
    found = named_.find({std::string(node.name), slot});
  if (found != named_.end()) {
    found->second.has_matched = true;
    return {&found->second.watch, true};
  }
  const bool passes = wildcard_ && filter_.passes(node.name, full, node.op, node.outputs[slot].type.name());
  return {passes ? &*wildcard_ : nullptr};
}

void Selection::refuse(const Watch& watch, const Body& body, const Node& node, int32_t slot,
                       std::string_view op) {
  const std::string type = node.outputs[slot].type.name();
  if (!watch.tolerates_failures) {
    throw Error(fmt::format("{} cannot take {}:{}, which is {}; leave it out, or give --tolerate-failures",
                            op, full_name(body, node.name), slot, type));
  }
  leave_out(fmt::format("{} cannot take {}", op, type));
}

std::vector<std::string> Selection::warnings() const {
  std::vector<std::string> lines;
  for (const auto& [key, named] : named_) {
    if (!named.has_matched)
      lines.push_back(fmt::format("the watch of {}:{} matches nothing", key.first, key.second));
  }
  for (const std::string& regex : filter_.idle())
    lines.push_back(fmt::format("the regex \"{}\" matches nothing", regex));
  for (const auto& [reason, count] : left_out_)
    lines.push_back(fmt::format("{} left out: {}", count, reason));
  return lines;
}

}  // namespace whynan::graph
