#include "whynan/capture/site_table.h"

#include <utility>

#include "whynan/capture/source_hints.h"

namespace whynan {
namespace {

constexpr unsigned kNodeBits = 18;
constexpr uint64_t kNodes = uint64_t{1} << kNodeBits;

// The high bits of a node's number name its thread: they shift its place, so that threads do not collide.
size_t place_of(uint64_t node) { return (node + (node >> 40U) * 40503) % kNodes; }
uint32_t tag_of(uint64_t node) { return static_cast<uint32_t>(node >> kNodeBits); }

}  // namespace

const Op& SiteTable::define_op(const std::string& name, bool elementwise) {
  OpTraits traits = op_traits(name);
  if (elementwise) traits.flags |= OpTraits::kElementwise;
  return ops_.try_emplace({name, elementwise}, Op{name, traits}).first->second;
}

uint32_t SiteTable::define_stack(Stack stack) {
  stack.id = static_cast<uint32_t>(stacks_.size());
  const SiteHints hints = hints_from(stack);
  return stacks_.emplace_back(StackEntry{std::move(stack), hints}).stack.id;
}

uint32_t SiteTable::find_or_add(uint32_t stack, const Op& op, uint32_t forward, Phase phase) {
  std::vector<Use>& uses = stacks_.at(stack).uses;
  for (const Use& use : uses) {
    if (use.op == &op && use.forward == forward && use.phase == phase) return use.site;
  }
  Site site{static_cast<uint32_t>(sites_.size()), stack, op.name, phase};
  if (forward != 0) site.inner_op = std::exchange(site.op, sites_[forward].op);
  uses.push_back({&op, forward, phase, site.id});
  return sites_.emplace_back(std::move(site)).id;
}

uint32_t SiteTable::site_for(uint32_t stack, const Op& op, Phase phase) {
  return find_or_add(stack, op, 0, phase);
}

uint32_t SiteTable::derivative_site(uint32_t forward, const Op& op) {
  return find_or_add(sites_[forward].stack, op, forward, Phase::kBackward);
}

void SiteTable::remember_nodes(uint64_t first, uint64_t end, uint32_t site) {
  nodes_.resize(kNodes);
  for (uint64_t node = std::max(first, end - std::min(end, kNodes)); node < end; ++node) {
    nodes_[place_of(node)] = {tag_of(node), site};
  }
}

uint32_t SiteTable::site_of_node(uint64_t node) const {
  if (nodes_.empty()) return 0;
  const Node& entry = nodes_[place_of(node)];
  return entry.tag == tag_of(node) ? entry.site : 0;
}

}  // namespace whynan
