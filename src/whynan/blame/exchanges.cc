#include "whynan/blame/exchanges.h"

#include <algorithm>
#include <set>

#include "whynan/lineage/origin.h"
#include "whynan/ops/op_rule.h"

namespace whynan {
namespace {

constexpr uint32_t kFirstBorrowedId = 1U << 31U;
constexpr size_t kMaxHops = 32;  // of a value that passes from rank to rank

// One journal, with what joining it takes.
struct Party {
  const std::string* process = nullptr;
  Journal* journal = nullptr;
  std::map<uint64_t, std::vector<size_t>> sinks;  // by birth
  std::map<int64_t, uint64_t> first_wrong_zero;   // by step, its sequence number
  std::set<uint64_t> visited;                     // births
  std::map<std::pair<const Journal*, uint32_t>, uint32_t> borrowed_sites;

  // Our id for another journal's site.
  uint32_t borrow(const Journal& from, uint32_t id) {
    if (id == 0 || &from == journal) return id;
    const auto ours = static_cast<uint32_t>(kFirstBorrowedId + journal->sites.size());
    const auto [known, is_new] = borrowed_sites.try_emplace({&from, id}, ours);
    if (is_new) {
      Site& site = journal->sites[ours] = from.site(id);
      (journal->stacks[ours] = from.stack_of(id)).id = site.id = site.stack = ours;
    }
    return known->second;
  }
};

struct Send {
  Party* party = nullptr;
  size_t index = 0;
  bool is_thinned = false;  // later sends from its site were left out

  [[nodiscard]] const Sink& sink() const { return party->journal->sinks[index]; }
  [[nodiscard]] Birth& birth() const { return party->journal->births.at(sink().birth); }
};

struct Sender {
  const Send* send = nullptr;
  bool is_guess = false;
};

// The op that turned a mask from another rank into NaN, or took it to the loss, is the culprit.
void blame_user_of_mask(Birth& birth, const std::vector<Sink*>& sinks) {
  const auto is_harm = [](const Sink* sink) {
    return std::isnan(sink->value) || (sink->kind == SinkKind::kLoss && sink->elements == 1);
  };
  const auto first = std::find_if(sinks.begin(), sinks.end(), is_harm);
  if (first == sinks.end()) return;
  const Sink& harm = **first;
  const auto turn = std::find_if(harm.path.begin(), harm.path.end(),
                                 [&](const Hop& hop) { return hop.value != birth.value; });
  birth = {.id = birth.id,
           .sequence = birth.sequence,
           .site = (turn != harm.path.end() ? *turn : harm.path.back()).site,
           .step = harm.step,
           .kind = std::isnan(harm.value) ? BirthKind::kDomain : BirthKind::kPole,
           .value = harm.value,
           .dtype = birth.dtype,
           .inferred = true,
           .masks = {birth.site}};
  for (Sink* sink : sinks) {
    if (is_harm(sink)) sink->intent = Intent::kComputed;
    const auto born = std::find_if(sink->path.begin(), sink->path.end(),
                                   [&](const Hop& hop) { return hop.site == birth.site; });
    if (born != sink->path.end()) sink->path.erase(sink->path.begin(), born + 1);
  }
}

// The receiver had to take the value for a computed one.
Intent intent_at(const Sink& sink, const Sink& sent) {
  if (sent.intent != Intent::kMarker) return sent.intent;
  const bool is_used = sink.spread || sink.through_derivative ||
                       class_of(sink.value) != class_of(sent.value) || sink.kind == SinkKind::kLoss ||
                       sink.kind == SinkKind::kDecision;
  return is_used ? Intent::kComputed : Intent::kMarker;
}

class Joiner {
 public:
  Joiner(Trace& trace, bool is_complete) : is_complete_(is_complete) {
    parties_.reserve(trace.journals.size());
    for (auto& [process, journal] : trace.journals) index(parties_.emplace_back(Party{&process, &journal}));
  }

  void run() {
    for (Party& party : parties_) {
      for (auto& [id, birth] : party.journal->births) resolve(party, birth);
    }
  }

 private:
  void index(Party& party) {
    const Journal& journal = *party.journal;
    std::map<uint32_t, int64_t> sends_by_site;
    for (size_t index = 0; index < journal.sinks.size(); ++index) {
      const Sink& sink = journal.sinks[index];
      const auto birth = journal.births.find(sink.birth);
      if (birth == journal.births.end()) continue;
      if (birth->second.received) party.sinks[sink.birth].push_back(index);
      if (sink.kind == SinkKind::kWrongZero)
        party.first_wrong_zero.try_emplace(sink.step.value_or(0), sink.sequence);
      if (!sink.sent) continue;
      const Send send{&party, index, ++sends_by_site[birth->second.site] >= kMaxRepeatedSinks};
      sends_[*sink.sent].push_back(send);
      if (send.is_thinned) thinned_.try_emplace(*sink.sent, send);
    }
  }

  static Sender best_of(const std::vector<Send>& sends, ValueClass kind) {
    const auto order = [&](const Send& send) {
      const Birth& birth = send.birth();
      const bool is_passed_on = birth.received || send.party->journal->born_elsewhere.contains(birth.id);
      return std::tuple(class_of(send.sink().value) != kind, send.sink().intent, birth.step, is_passed_on,
                        birth.sequence, send.party->journal->process.rank);
    };
    return {&*std::min_element(sends.begin(), sends.end(),
                               [&](const Send& a, const Send& b) { return order(a) < order(b); })};
  }

  Sender sender_of(const Birth& arrival) {
    const Exchange& exchange = *arrival.received;
    const auto [known, is_new] = senders_.try_emplace({exchange, class_of(arrival.value)});
    Sender& sender = known->second;
    if (!is_new) return sender;
    if (const auto exact = sends_.find(exchange); exact != sends_.end())
      return sender = best_of(exact->second, class_of(arrival.value));
    const auto any_rank = sends_.lower_bound({exchange.channel});
    if (exchange.channel.ends_with('/') && any_rank != sends_.end() &&
        any_rank->first.channel.starts_with(exchange.channel))
      return sender = {any_rank->second.data(), true};
    auto earlier = thinned_.lower_bound(exchange);
    if (earlier != thinned_.begin() && std::prev(earlier)->first.channel == exchange.channel)
      sender = {&std::prev(earlier)->second, true};
    return sender;
  }

  // With no recursion, since a value may have been passed on any number of times.
  void resolve(Party& first_party, Birth& first_birth) {
    std::vector<std::tuple<Party*, Birth*, Sender>> chain;
    Party* party = &first_party;
    for (Birth* birth = &first_birth; birth->received && party->visited.insert(birth->id).second;) {
      const Sender sender = sender_of(*birth);
      if (sender.send == nullptr) {
        blame_sum(*party->journal, *birth);
        break;
      }
      chain.emplace_back(party, birth, sender);
      party = sender.send->party;
      birth = &sender.send->birth();
    }
    std::for_each(chain.rbegin(), chain.rend(), [](const auto& link) { std::apply(graft, link); });
  }

  // Every rank sent finite values.
  void blame_sum(const Journal& journal, Birth& birth) const {
    if (!is_complete_ || !op_traits(journal.site(birth.site).op).is(op_flag::kArithmetic)) return;
    birth.kind = BirthKind::kOverflow;
    birth.inferred = true;
    birth.received.reset();
  }

  static Birthplace birthplace_of(const Send& send) {
    const Party& party = *send.party;
    const auto earlier = party.journal->born_elsewhere.find(send.sink().birth);
    if (earlier != party.journal->born_elsewhere.end()) return earlier->second;
    const auto zero = party.first_wrong_zero.find(send.sink().step.value_or(0));
    return {*party.process, send.sink().birth, send.index,
            zero != party.first_wrong_zero.end() && zero->second < send.birth().sequence};
  }

  static void graft(Party* party, Birth* arrival, const Sender& sender) {
    Journal& journal = *party->journal;
    const Journal& from = *sender.send->party->journal;
    Sink sent = sender.send->sink();
    sent.path.resize(std::min(sent.path.size(), kMaxHops));
    for (Hop& hop : sent.path) hop.site = party->borrow(from, hop.site);
    sent.path.push_back({arrival->site, arrival->value});

    Birth birth = sender.send->birth();
    birth.id = arrival->id;
    birth.sequence = arrival->sequence;
    birth.site = party->borrow(from, birth.site);
    birth.received.reset();
    for (uint32_t& mask : birth.masks) mask = party->borrow(from, mask);
    for (Evidence& operand : birth.operands) operand.producer = party->borrow(from, operand.producer);

    std::vector<Sink*> sinks;
    for (const size_t index : party->sinks[birth.id]) {
      Sink& sink = *sinks.emplace_back(&journal.sinks[index]);
      sink.intent = intent_at(sink, sent);
      sink.path.insert(sink.path.begin(), sent.path.begin(), sent.path.end());
      sink.through_derivative |= sent.through_derivative;
      sink.entered_layers |= sent.entered_layers;
      sink.spread |= sent.spread;
      sink.inferred |= sent.inferred || sender.is_guess;
    }
    const uint32_t sent_site = birth.site;
    if (sent.intent == Intent::kMask) blame_user_of_mask(birth, sinks);
    if (birth.site == sent_site) journal.born_elsewhere[birth.id] = birthplace_of(*sender.send);
    *arrival = std::move(birth);
  }

  const bool is_complete_;
  std::vector<Party> parties_;
  std::map<Exchange, std::vector<Send>> sends_;
  std::map<Exchange, Send> thinned_;
  std::map<std::pair<Exchange, ValueClass>, Sender> senders_;
};

}  // namespace

void join_exchanges(Trace& trace, bool is_complete) { Joiner(trace, is_complete).run(); }

}  // namespace whynan
