#include "whynan/shadow/advice.h"

#include <limits>
#include <unordered_set>

#include "whynan/shadow/ranking.h"

namespace whynan::shadow {

Advice::Advice(Target target, Lines& lines, int64_t room)
    : target_(std::move(target)),
      lines_(lines),
      room_(room),
      slice_({&target_.value, 1}, Slice::kFromLeaves) {
  std::unordered_map<size_t, size_t> places;
  for (const Slice::Step& step : slice_.steps()) {
    const Node& node = *step.node;
    const size_t number = lines_.module_of(node.site);
    const auto [place, is_new] = places.try_emplace(number, modules_.size());
    if (is_new) modules_.push_back({number, node.site});
    modules_[place->second].has_layer |= node.traits->is(op_flag::kContracts);
  }
}

std::optional<HostValues> Advice::result_with(std::span<const Module> narrow, DType type) {
  std::unordered_set<size_t> numbers;
  for (const Module& module : narrow) numbers.insert(module.number);
  Replay replay(slice_, room_);
  for (const Slice::Step& step : slice_.steps()) {
    const Node& node = *step.node;
    Precision precision{is_coarse(node.outputs[0].dtype) ? Precision::kWider : Precision::kOwn};
    const bool is_for_op = info(type).size > 1 || node.traits->is(op_flag::kContracts);
    if (is_for_op && numbers.contains(lines_.module_of(node.site))) precision.as = type;
    if (!replay.run(step, precision)) return std::nullopt;
    replay.finish(step);
  }
  return replay.at(slice_.target_slot(0))->read();
}

std::optional<double> Advice::error_with(std::span<const Module> narrow, DType type) {
  const std::optional<HostValues> result = result_with(narrow, type);
  const auto found = result ? compare(*result, reference_, target_.part) : std::nullopt;
  const auto all = compare(reference_, reference_, target_.part);
  if (!found || !all) return std::nullopt;
  return found->count < all->count ? std::numeric_limits<double>::infinity() : target_.error_in(*found);
}

std::optional<RoundingProfile> Advice::rank_modules(DType type) {
  if (reference_.data == nullptr) reference_ = result_with({}, type).value_or(HostValues{});
  std::vector<Module> ranked = modules_;
  // float8 is only for the inputs of layers.
  std::erase_if(ranked, [&](const Module& module) { return info(type).size == 1 && !module.has_layer; });
  const std::optional<Ranking> ranking = rank_by_error(ranked.size(), [&](std::span<const size_t> places) {
    std::vector<Module> narrow;
    for (const size_t place : places) narrow.push_back(ranked[place]);
    return error_with(narrow, type);
  });
  if (!ranking) return std::nullopt;
  RoundingProfile profile{.sink_site = target_.site,
                          .error = ranking->error,
                          .as = type,
                          .kept = static_cast<int64_t>(ranking->kept),
                          .error_after = ranking->error_after};
  for (const size_t place : ranking->order)
    profile.modules.push_back({ranked[place].site, ranking->errors[place]});
  return profile;
}

}  // namespace whynan::shadow
