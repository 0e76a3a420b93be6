#pragma once

#include <map>

#include "whynan/lineage/ledger.h"
#include "whynan/ops/op_rule.h"

namespace whynan {

struct Op {
  std::string name;
  OpTraits traits;
};

// Numbers the stacks and sites of one process, from 1, and maps derivative nodes to their forward sites.
// It keeps to a few large blocks: small ones that outlive a step would fragment the program's heap.
class SiteTable {
 public:
  // What every op asks of its stack.
  struct StackFacts {
    SiteHints hints;
    Role role = Role::kPlain;
    bool in_module = false;
  };

  SiteTable();

  // The reference stays valid. `elementwise` is the runtime's own word, for ops that the table lacks. An op
  // that is `like` another has that one's traits, and is still shown by its own name.
  const Op& define_op(const std::string& name, bool elementwise, const std::string& like = "");
  uint32_t define_stack(Stack stack);

  // For derivative code in Python, which runs outside its module, and on a GPU's thread with no caller at
  // all. It gets both from the forward call that made `node`.
  uint32_t backward_stack(uint32_t stack, uint64_t node);
  // The frames of a kernel, on top of the stack that launched it.
  uint32_t kernel_stack(uint32_t kernel, uint32_t launch);

  uint32_t site_for(uint32_t stack, const Op& op, Phase phase);
  // The site of an op that is part of the derivative of `forward`.
  uint32_t derivative_site(uint32_t forward, const Op& op);

  // True once in each step for a site that is inside a module.
  bool take_sample(uint32_t site, int64_t step, uint32_t recording);

  void remember_nodes(uint64_t first, uint64_t end, uint32_t site);
  // 0 if the node is unknown, or was made too long ago.
  [[nodiscard]] uint32_t site_of_node(uint64_t node) const;

  [[nodiscard]] Stack stack(uint32_t id) const;
  [[nodiscard]] Site site(uint32_t id) const;
  [[nodiscard]] uint32_t stack_of(uint32_t site) const { return sites_[site].stack; }
  [[nodiscard]] const StackFacts& facts(uint32_t stack) const { return stacks_.at(stack).facts; }
  [[nodiscard]] SiteHints hints(uint32_t site_id) const { return facts(sites_[site_id].stack).hints; }

 private:
  struct StackEntry {
    StackFacts facts;
    uint32_t last_site = 0;
    size_t start = 0;  // in encoded_stacks_
    size_t size = 0;
  };
  struct SiteEntry {
    const Op* op = nullptr;
    uint32_t stack = 0;
    uint32_t forward = 0;
    uint32_t previous = 0;  // on the same stack, which runs few ops: a search beats a hash
    Phase phase = Phase::kForward;
    std::pair<uint32_t, int64_t> sampled{};  // the recording and the step
  };
  struct Node {
    uint32_t tag = 0;
    uint32_t site = 0;
  };

  uint32_t find_or_add(uint32_t stack, const Op& op, uint32_t forward, Phase phase);

  std::map<std::tuple<std::string, bool, std::string>, Op, std::less<>> ops_;
  std::string encoded_stacks_;
  std::vector<StackEntry> stacks_;
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> joined_stacks_;  // by the inner and the outer one
  std::vector<SiteEntry> sites_{1};
  std::vector<Node> nodes_;
};

}  // namespace whynan
