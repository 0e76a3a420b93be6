#pragma once

#include <map>

#include "whynan/lineage/ledger.h"
#include "whynan/lineage/op_table.h"

namespace whynan {

struct Op {
  std::string name;
  OpTraits traits;
};

// Numbers the stacks and sites of one process, from 1, and maps derivative nodes to their forward sites.
class SiteTable {
 public:
  // The reference stays valid. `elementwise` is the runtime's own word, for ops that the table lacks.
  const Op& define_op(const std::string& name, bool elementwise);
  uint32_t define_stack(Stack stack);

  uint32_t site_for(uint32_t stack, const Op& op, Phase phase);
  // The site of an op that is part of the derivative of `forward`.
  uint32_t derivative_site(uint32_t forward, const Op& op);

  void remember_nodes(uint64_t first, uint64_t end, uint32_t site);
  // 0 if the node is unknown, or was made too long ago.
  [[nodiscard]] uint32_t site_of_node(uint64_t node) const;

  [[nodiscard]] const Stack& stack(uint32_t id) const { return stacks_[id].stack; }
  [[nodiscard]] const Site& site(uint32_t id) const { return sites_[id]; }
  [[nodiscard]] SiteHints hints(uint32_t site_id) const { return stacks_[sites_[site_id].stack].hints; }

 private:
  struct Use {
    const Op* op;
    uint32_t forward;
    Phase phase;
    uint32_t site;
  };
  struct StackEntry {
    Stack stack;
    SiteHints hints;
    std::vector<Use> uses;  // a stack runs few ops, so a search beats a hash
  };
  struct Node {
    uint32_t tag = 0;
    uint32_t site = 0;
  };

  uint32_t find_or_add(uint32_t stack, const Op& op, uint32_t forward, Phase phase);

  std::map<std::pair<std::string, bool>, Op> ops_;
  std::vector<StackEntry> stacks_{1};
  std::vector<Site> sites_{1};
  std::vector<Node> nodes_;
};

}  // namespace whynan
