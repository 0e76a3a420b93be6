#include "whynan/lineage/intent.h"

namespace whynan {

void enter_sink(Ledger& ledger, const Origin& origin, const Moment& now, Sink sink) {
  LiveBirth& birth = *origin.birth;
  // A marker that was kept must not speak for the same value once it has been computed with.
  uint32_t& entered = is_expected(sink) ? birth.expected_sinks : birth.reported_sinks;
  if ((entered & bit_of(sink.kind)) != 0) return;
  // An escape is judged by what escapes, so an infinite one does not speak for a later NaN.
  if (sink.kind != SinkKind::kEscape || origin.value_class == kNan) entered |= bit_of(sink.kind);
  ledger.add_sink(birth.record, sink_for(origin, now, std::move(sink)));
}

}  // namespace whynan
