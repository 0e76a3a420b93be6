#pragma once

#include "whynan/record/recorder.h"
#include "whynan/shadow/shadow.h"

namespace whynan::shadow {

class RecorderLog final : public Log {
 public:
  Stack stack_of(uint32_t site) override;
  void add(Rounding rounding) override;
  void add(const RoundingProfile& profile) override;
  void count_ops(int64_t count) override;
};

// A shadow at the level of the recording that is going on, whose facts go to its journal.
class RecordedShadow {
  RecorderLog log_;

 public:
  Shadow shadow{log_, Recorder::instance().level() == Level::kShadow, Recorder::instance().advised_type()};
};

}  // namespace whynan::shadow
