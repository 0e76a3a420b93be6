#pragma once

#include <map>

#include "whynan/record/repro/repro_case.h"

namespace whynan {

// Reproducers that may yet be needed, in bounded memory: most births never do harm.
class ReproCache {
 public:
  // How far to cut the inputs of the next birth at a site. Those of a routine one are cut small.
  [[nodiscard]] int64_t wanted_bytes(uint32_t site) const;
  void add(ReproCase repro_case);
  // Null if it is gone.
  [[nodiscard]] const ReproCase* find(const Birth& birth) const;
  // Its value has reached a sink, so it is the last to go. Returns it the first time, if it is here.
  ReproCase* suspect(const Birth& birth);
  [[nodiscard]] bool has_suspects() const { return has_suspects_; }
  // Drops the large ones whose values lived for one step, long ago.
  void age(int64_t step);

 private:
  struct Entry {
    ReproCase repro_case;
    bool is_suspect = false;
  };
  struct SiteShelf {
    std::map<uint64_t, Entry> entries;  // by birth
    int64_t bytes = 0;
    int64_t births = 0;
  };

  void count(SiteShelf& cache, int64_t bytes);
  void drop_one(SiteShelf& cache);
  void make_room();

  std::map<uint32_t, SiteShelf> sites_;
  int64_t bytes_ = 0;
  bool has_suspects_ = false;
};

}  // namespace whynan
