#include "whynan/record/site_table.h"

#include <utility>

#include "whynan/lineage/source_hints.h"
#include "whynan/trace/codec.h"

namespace whynan {
namespace {

constexpr unsigned kNodeBits = 18;
constexpr uint64_t kNodes = uint64_t{1} << kNodeBits;

// The high bits of a node's number name its thread: they shift its place, so that threads do not collide.
size_t place_of(uint64_t node) { return (node + (node >> 40U) * 40503) % kNodes; }
uint32_t tag_of(uint64_t node) { return static_cast<uint32_t>(node >> kNodeBits); }

}  // namespace

const Op& SiteTable::define_op(const std::string& name, bool elementwise, const std::string& like) {
  // Finding a rule may try every pattern, and some callers come with each step.
  if (const auto known = ops_.find(std::tie(name, elementwise, like)); known != ops_.end())
    return known->second;
  OpTraits traits = op_traits(like.empty() ? name : like);
  // A step of a softmax that the runtime has taken apart.
  traits.flags |= op_traits(name).flags & op_flag::kNormalisesRow;
  if (elementwise) traits.flags |= op_flag::kElementwise;
  return ops_.try_emplace({name, elementwise, like}, Op{name, traits}).first->second;
}

SiteTable::SiteTable() { define_stack({}); }

uint32_t SiteTable::define_stack(Stack stack) {
  const uint32_t id = stack.id = static_cast<uint32_t>(stacks_.size());
  StackEntry entry{.facts = {hints_from(stack), stack.role, !stack.name.empty()},
                   .start = encoded_stacks_.size()};
  encoded_stacks_ += begin_block("");
  append_record(encoded_stacks_, std::move(stack));
  entry.size = encoded_stacks_.size() - entry.start;
  stacks_.push_back(entry);
  return id;
}

Stack SiteTable::stack(uint32_t id) const {
  Stack stack;
  decode_block(std::string_view(encoded_stacks_).substr(stacks_[id].start, stacks_[id].size),
               [&](std::string_view, Record&& record) { stack = std::get<Stack>(std::move(record)); });
  return stack;
}

uint32_t SiteTable::backward_stack(uint32_t id, uint64_t node) {
  const uint32_t forward_site = facts(id).in_module ? 0 : site_of_node(node);
  if (forward_site == 0) return id;
  const auto [entry, is_new] = joined_stacks_.try_emplace({id, stack_of(forward_site)}, id);
  if (!is_new) return entry->second;
  Stack own = stack(id);
  const Stack forward = stack(stack_of(forward_site));
  if (own.frames.empty() || forward.frames.empty()) return id;
  const bool has_caller = !own.frames.back().library || own.frames.back().file == forward.frames.back().file;
  if (has_caller && forward.name.empty()) return id;
  own.name = forward.name;
  if (!has_caller) own.frames.insert(own.frames.end(), forward.frames.begin(), forward.frames.end());
  return entry->second = define_stack(std::move(own));
}

uint32_t SiteTable::kernel_stack(uint32_t kernel, uint32_t launch) {
  const auto [entry, is_new] = joined_stacks_.try_emplace({kernel, launch});
  if (!is_new) return entry->second;
  Stack joined = stack(launch);
  const std::vector<Frame> inner = stack(kernel).frames;
  joined.frames.insert(joined.frames.begin(), inner.begin(), inner.end());
  return entry->second = define_stack(std::move(joined));
}

Site SiteTable::site(uint32_t id) const {
  const SiteEntry& entry = sites_[id];
  Site site{id, entry.stack, entry.op->name, entry.phase};
  if (entry.forward != 0) site.inner_op = std::exchange(site.op, this->site(entry.forward).op);
  return site;
}

bool SiteTable::take_sample(uint32_t site, int64_t step, uint32_t recording) {
  SiteEntry& entry = sites_[site];
  const std::pair now(recording, step);
  return facts(entry.stack).in_module && std::exchange(entry.sampled, now) != now;
}

uint32_t SiteTable::find_or_add(uint32_t stack, const Op& op, uint32_t forward, Phase phase) {
  uint32_t& last = stacks_.at(stack).last_site;
  for (uint32_t id = last; id != 0; id = sites_[id].previous) {
    const SiteEntry& site = sites_[id];
    if (site.op == &op && site.forward == forward && site.phase == phase) return id;
  }
  sites_.push_back({&op, stack, forward, last, phase});
  return last = static_cast<uint32_t>(sites_.size() - 1);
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
