#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Which of a process's events are worth their room.
namespace whynan {

// Consecutive events that are kept or dropped together: whole steps, or a piece of a very long one.
struct Stretch {
  uint64_t first_sequence = 0;
  uint64_t last_sequence = 0;
  size_t bytes = 0;
  int64_t events = 0;
  // Those of a rank or higher are evenly spaced, half as many with each rank, and at the same steps in any
  // run.
  int rank = 0;
  double jump = 0;  // the largest factor by which a site's magnitude passed its recent peak
  bool is_wanted = true;
};

// Sets `is_wanted`, for at most seven eighths of `room`. Both lists are in order; `findings` holds sequence
// numbers.
void choose_stretches(std::span<Stretch* const> stretches, std::span<const uint64_t> findings, size_t room);

}  // namespace whynan
