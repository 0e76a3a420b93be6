#include "whynan/capture/exhibits.h"

namespace whynan {

struct Exhibits::State {};

Exhibits::Exhibits(const SiteTable&, const RecordingOptions&) {}
Exhibits::~Exhibits() = default;
void Exhibits::forget() {}
void Exhibits::begin(const CapturedOp&, const OpCall&) {}
void Exhibits::end() {}
void Exhibits::note_birth(const Birth&) {}
void Exhibits::note_sink(const Birth&, const Sink&, JournalKeeper&) {}

}  // namespace whynan
