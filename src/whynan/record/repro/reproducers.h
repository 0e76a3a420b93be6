#pragma once

#include "whynan/lineage/op_call.h"
#include "whynan/record/journal_writer.h"

namespace whynan {

struct CapturedOp;

// Keeps the inputs of ops that gave birth, and writes a reproducer for a birth that does harm.
class Reproducers {
 public:
  Reproducers(const SiteTable& sites, const RecordingOptions& options);
  ~Reproducers();

  void forget();
  // Around the lineage of an op on the host.
  void begin(const CapturedOp& op, const OpCall& call);
  void end();
  void note_birth(const Birth& birth);
  void note_sink(const Birth& birth, const Sink& sink, JournalWriter& journal_writer);
  // Writes those that only the end shows to be due, for the verdict on all from sequence number `since`.
  void settle(JournalWriter& journal_writer, uint64_t since);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace whynan
