#pragma once

#include <cstdint>

namespace whynan::shadow {

// How much memory the shadow may take, and when it follows the program.
//
// The default level follows samples of passes, the first ones included, and rests between them. That is
// counted in ops and never in time, so the same passes are checked on any machine.
class Budget {
 public:
  // With `is_unlimited` it never rests, and may take half of the memory that is free.
  explicit Budget(bool is_unlimited);

  [[nodiscard]] bool is_unlimited() const { return is_unlimited_; }
  // For the graph. Past this, it starts anew.
  [[nodiscard]] int64_t history_bytes() const;
  // For the graph, the cached shadows and a replay together.
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  // The program's memory changes, and is slow to ask for.
  void look_at_memory(int64_t own_bytes);

  // The graph's small blocks lie between the program's large ones, so the heap cannot reuse all that is
  // freed. This gives such pages back to the system, after so many bytes of new tensors.
  void note_allocation(int64_t bytes);

  void note_op();
  void note_work(int64_t work) { work_ += work; }
  void note_pass();
  [[nodiscard]] bool is_sample_over() const;
  // Gives the number of ops until the next one.
  int64_t end_sample();

 private:
  bool is_unlimited_;
  int64_t bytes_;
  int64_t allowed_work_;
  int64_t allocated_ = 0;  // since the heap was last trimmed
  int64_t ops_ = 0;
  int64_t work_ = 0;
  int passes_since_spent_ = 0;
};

}  // namespace whynan::shadow
