#include "whynan/lineage/origin.h"

#include <tuple>

namespace whynan {
namespace {

// A path keeps its first hops, and after those only the ones that change the value or the phase.
constexpr size_t kPlainHops = 4;
constexpr size_t kMaxHops = 12;

auto blame_rank(const Origin& origin) {
  return std::tuple(origin.is_deliberate_infinity(), origin.is_marker(),
                    origin.kind() == BirthKind::kUninitialised, origin.birth->silenced,
                    origin.birth->routine);
}

OriginPtr with_alternative(Origin origin, Origin alternative) {
  alternative.alternative = nullptr;
  origin.alternative = std::make_shared<Origin>(std::move(alternative));
  return std::make_shared<Origin>(std::move(origin));
}

}  // namespace

bool Origin::is_marker() const {
  const bool placed = kind() == BirthKind::kLiteral || kind() == BirthKind::kExternal ||
                      kind() == BirthKind::kUninitialised || birth->outside;
  return placed && !spread && !through_derivative && value_class == class_of(birth->record.value);
}

OriginPtr first_origin(LiveBirth birth, Phase phase) {
  const ValueClass value_class = class_of(birth.record.value);
  return std::make_shared<Origin>(Origin{.birth = std::make_shared<LiveBirth>(std::move(birth)),
                                         .value_class = value_class,
                                         .phase = phase,
                                         .through_derivative = phase == Phase::kBackward});
}

OriginPtr pass_through(const OriginPtr& from, const Moment& moment, ValueClass result, bool mixes,
                       std::vector<double> operands) {
  const bool changes = result != from->value_class || moment.phase != from->phase;
  const bool adds_hop = from->path.size() < (changes ? kMaxHops : kPlainHops);
  const bool derivative = from->through_derivative || moment.phase == Phase::kBackward;
  const bool spread = from->spread || mixes;
  if (!adds_hop && result == from->value_class && derivative == from->through_derivative &&
      spread == from->spread) {
    return from;
  }
  auto next =
      std::make_shared<Origin>(Origin{from->birth, from->path, result, moment.phase, derivative, spread});
  next->other_masks = from->other_masks;
  if (adds_hop) next->path.push_back({moment.site, value_of(result), std::move(operands)});
  if (from->alternative) next->alternative = pass_through(from->alternative, moment, result, mixes);
  return next;
}

OriginPtr either(const OriginPtr& first, const OriginPtr& second) {
  if (!first || !second) return first ? first : second;
  const bool swaps = blame_rank(*second) < blame_rank(*first);
  const OriginPtr& kept = swaps ? second : first;
  const OriginPtr& other = swaps ? first : second;
  const bool is_news = other->birth->record.site != kept->birth->record.site &&
                       !other->is_deliberate_infinity() &&
                       (!kept->alternative || blame_rank(*other) < blame_rank(*kept->alternative));
  return is_news ? with_alternative(*kept, *other) : kept;
}

OriginPtr survivor(const OriginPtr& origin, double share) {
  const auto misfit = [&](const Origin& one) {
    const Birth& birth = one.birth->record;
    const double born = static_cast<double>(std::max<int64_t>(birth.count, 1)) /
                        static_cast<double>(element_count(birth.shape));
    return std::pair(blame_rank(one), std::abs(std::log(share / born)));
  };
  return origin->alternative && misfit(*origin->alternative) < misfit(*origin)
             ? with_alternative(*origin->alternative, *origin)
             : origin;
}

Sink sink_for(const Origin& origin, const Moment& now, Sink sink) {
  const LiveBirth& birth = *origin.birth;
  sink.birth = birth.record.id;
  sink.site = now.site;
  sink.sequence = now.sequence;
  sink.step = now.step;
  sink.value = value_of(origin.value_class);
  sink.path = origin.path;
  sink.through_derivative = origin.through_derivative;
  sink.spread = origin.spread;
  sink.tested = birth.tested;
  sink.entered_layers = birth.entered_layers;
  sink.inferred = sink.inferred || origin.alternative;
  return sink;
}

bool blamed_before(const Origin& a, const Origin& b) {
  const auto rank = [](const Origin& origin) {
    return std::tuple(origin.value_class != kNan, origin.is_deliberate_infinity(), origin.birth->record.id,
                      origin.through_derivative, origin.is_marker());
  };
  return rank(a) < rank(b);
}

}  // namespace whynan
