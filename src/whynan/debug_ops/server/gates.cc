#include "whynan/debug_ops/server/gates.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

namespace whynan::tfdbg {

void Gates::set(std::string pattern, GateState state) {
  const auto colons = std::count(pattern.begin(), pattern.end(), ':');
  if (colons > 2) throw Error(fmt::format("\"{}\" is not of the form node[:slot[:DebugOp]]", pattern));
  // A client that sends no graph never names a disabled op, so a plain name has to stand for itself.
  if (pattern.find_first_of("*?[") == std::string::npos)
    add_key(parse_watch_key(pattern + (colons == 0   ? ":0:DebugIdentity"
                                       : colons == 1 ? ":DebugIdentity"
                                                     : "")));
  pattern += colons == 0 ? ":*:*" : colons == 1 ? ":*" : "";

  const std::scoped_lock lock(mutex_);
  std::erase_if(rules_, [&](const auto& rule) { return rule.first == pattern; });
  for (auto& [text, gate] : gates_) apply(pattern, state, gate);
  rules_.emplace_back(std::move(pattern), state);
}

void Gates::add_key(const WatchKey& key) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = gates_.try_emplace(key.text(), Gate{key});
  if (!is_new) return;
  for (const auto& [pattern, state] : rules_) apply(pattern, state, entry->second);
}

void Gates::apply(const std::string& pattern, GateState state, Gate& gate) {
  if (fnmatch(pattern.c_str(), gate.key.text().c_str(), 0) != 0) return;
  gate.state = state;
  orders_.reset();
}

GateState Gates::state_of(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = gates_.find(key);
  return found == gates_.end() ? GateState::kDisabled : found->second.state;
}

std::map<std::string, GateState> Gates::states() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, GateState> states;
  for (const auto& [text, gate] : gates_) states.emplace(text, gate.state);
  return states;
}

std::shared_ptr<const GateOrders> Gates::orders() {
  const std::scoped_lock lock(mutex_);
  if (orders_) return orders_;
  std::vector<GateChange> first;
  std::vector<GateChange> last;
  std::set<std::string> breakpoints;
  for (auto& [text, gate] : gates_) {
    gate.was_enabled = gate.was_enabled || gate.state != GateState::kDisabled;
    if (!gate.was_enabled) continue;
    // TensorFlow logs an error when it is told to disable an op that is not enabled.
    if (gate.state == GateState::kDisabled) first.push_back({gate.key, GateState::kReadOnly});
    first.push_back({gate.key, gate.state});
    if (gate.state != GateState::kReadWrite) continue;
    last.push_back({gate.key, GateState::kReadOnly});
    breakpoints.insert(text);
  }
  return orders_ = std::make_shared<GateOrders>(
             GateOrders{encode_reply(first), encode_reply(last), std::move(breakpoints)});
}

}  // namespace whynan::tfdbg
