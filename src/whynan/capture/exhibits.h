#pragma once

#include "whynan/capture/journal_keeper.h"
#include "whynan/lineage/op_call.h"

namespace whynan {

struct CapturedOp;

// Keeps the inputs of ops that gave birth, and writes a reproducer for a birth that does harm.
class Exhibits {
 public:
  Exhibits(const SiteTable& sites, const RecordingOptions& options);
  ~Exhibits();

  void forget();
  // Around the lineage of an op on the host.
  void begin(const CapturedOp& op, const OpCall& call);
  void end();
  void note_birth(const Birth& birth);
  void note_sink(const Birth& birth, const Sink& sink, JournalKeeper& keeper);
  // Writes those that only the end shows to be due, for the verdict on all from sequence number `since`.
  void settle(JournalKeeper& keeper, uint64_t since);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace whynan
