#include "whynan/ops/op_rule.h"

#include <fnmatch.h>

#include <map>
#include <unordered_map>

#include "whynan/base/words.h"
#include "whynan/ops/families.h"

namespace whynan {
namespace {

struct RuleIndex {
  std::unordered_map<std::string_view, const OpRule*> by_name;
  std::vector<std::pair<std::string, const OpRule*>> patterns;  // the longest first
  std::map<std::pair<Runtime, std::string_view>, std::string_view> neutral_names;

  void add(const OpRule& rule) {
    const std::vector<std::string_view> names = op_family::split_names(rule.names);
    for (const std::string_view name : names) {
      if (name.find('*') == std::string_view::npos) {
        by_name.emplace(name, &rule);
      } else {
        patterns.emplace_back(name, &rule);
      }
    }
    for (const auto& [runtime, own] :
         {std::pair(Runtime::kTorch, rule.torch), std::pair(Runtime::kTensorFlow, rule.tensorflow),
          std::pair(Runtime::kJax, rule.jax), std::pair(Runtime::kOnnx, rule.onnx)}) {
      for (const std::string_view name : op_family::split_names(own))
        neutral_names.emplace(std::pair(runtime, name), names.front());
    }
  }
};

const RuleIndex& rule_index() {
  // Never destroyed: other threads may run ops while the process exits.
  static const RuleIndex& index = *[] {
    auto* made = new RuleIndex;
    for (const op_family::Rules family : op_family::all()) {
      for (const OpRule& rule : family) made->add(rule);
    }
    std::stable_sort(made->patterns.begin(), made->patterns.end(),
                     [](const auto& a, const auto& b) { return a.first.size() > b.first.size(); });
    return made;
  }();
  return index;
}

}  // namespace

std::vector<std::string_view> op_family::split_names(std::string_view names) {
  std::vector<std::string_view> split;
  while (!names.empty()) {
    split.push_back(names.substr(0, names.find(' ')));
    names.remove_prefix(std::min(names.size(), split.back().size() + 1));
  }
  return split;
}

std::string neutral_name(Runtime runtime, std::string_view op) {
  const auto& names = rule_index().neutral_names;
  if (const auto found = names.find({runtime, op}); found != names.end()) return std::string(found->second);
  return runtime == Runtime::kOnnx ? snake_case(op) : std::string(op);
}

const OpRule& op_rule(std::string_view neutral_name) {
  static constexpr OpRule kNone;
  const RuleIndex& index = rule_index();
  if (const auto found = index.by_name.find(neutral_name); found != index.by_name.end())
    return *found->second;
  if (neutral_name.find("::") != std::string_view::npos) return kNone;  // another library's
  const std::string name(neutral_name);
  for (const auto& [pattern, rule] : index.patterns) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0) return *rule;
  }
  return kNone;
}

}  // namespace whynan
