#include "whynan/capture/lookout.h"

namespace whynan {

struct Lookout::State {};

Lookout::Lookout(JournalKeeper&, const SiteTable&, const RecordingOptions&) {}
Lookout::~Lookout() = default;
void Lookout::see(const EventView&) {}
void Lookout::see(const Event&) {}
void Lookout::see(const LossScale&) {}
void Lookout::see(const Sink&) {}
void Lookout::step_ended(int64_t) {}

}  // namespace whynan
