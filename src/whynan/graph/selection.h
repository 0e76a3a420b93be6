#pragma once

#include <map>

#include "whynan/graph/graph.h"

namespace re2 {
class RE2;
}

// Which tensors are watched, and how.
namespace whynan::graph {

struct DebugOp {
  std::string name;
  std::vector<std::pair<std::string, std::variant<std::string, float, int64_t, bool>>> attributes;
};

struct Watch {
  std::string node;  // "*" for every tensor that has no watch of its own
  int32_t slot = 0;
  std::vector<DebugOp> ops;
  std::vector<std::string> urls;
  bool tolerates_failures = false;
};

// Regexes, which match from the start of a text, as tfdbg's do.
class Filter {
 public:
  enum Field : uint8_t { kNode, kOp, kDType };

  // Throws std::invalid_argument for a bad regex.
  void add(Field field, bool allows, const std::string& regex);

  // Each field that has allowing regexes must match one, and none may match a denying one. A node in a
  // function goes by its own name and by `function/node`.
  bool passes(std::string_view node, std::string_view full_name, std::string_view op, std::string_view dtype);
  [[nodiscard]] bool is_empty() const { return rules_.empty(); }
  // The allowing regexes that have matched nothing.
  [[nodiscard]] std::vector<std::string> idle() const;

 private:
  struct Rule {
    Field field;
    bool allows;
    std::shared_ptr<re2::RE2> regex;
    bool has_matched = false;
  };
  std::vector<Rule> rules_;
};

class Selection {
 public:
  // A later watch of a tensor replaces an earlier one. Throws std::invalid_argument for a slot that cannot
  // be.
  Selection(std::vector<Watch> watches, Filter filter);

  struct Choice {
    const Watch* watch = nullptr;
    bool is_named = false;  // not by the wildcard
  };
  Choice choose(const Body& body, const Node& node, int32_t slot);

  // The op cannot take the tensor. Throws Error, unless the watch tolerates that.
  void refuse(const Watch& watch, const Body& body, const Node& node, int32_t slot, std::string_view op);
  // Each such reason is one warning, with a count.
  void leave_out(std::string reason, int64_t nodes = 1) { left_out_[std::move(reason)] += nodes; }

  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  struct Named {
    Watch watch;
    bool has_matched = false;
  };

  std::map<std::pair<std::string, int32_t>, Named> named_;
  std::optional<Watch> wildcard_;
  Filter filter_;
  std::map<std::string, int64_t> left_out_;
};

}  // namespace whynan::graph
