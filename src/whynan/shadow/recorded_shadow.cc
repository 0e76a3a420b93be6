#include "whynan/shadow/recorded_shadow.h"

namespace whynan::shadow {

Stack RecorderLog::stack_of(uint32_t site) { return Recorder::instance().stack_of(site); }

void RecorderLog::add(Rounding rounding) {
  Recorder::instance().with_journal([&](JournalWriter& journal, const Moment& now) {
    rounding.sequence = now.sequence;
    rounding.step = now.step;
    journal.add_rounding(rounding);
  });
}

void RecorderLog::add(const RoundingProfile& profile) {
  Recorder::instance().with_journal(
      [&](JournalWriter& journal, const Moment&) { journal.add_rounding_profile(profile); });
}

void RecorderLog::count_ops(int64_t count) {
  Recorder::instance().with_journal(
      [&](JournalWriter& journal, const Moment&) { journal.count_shadowed_ops(count); });
}

}  // namespace whynan::shadow
