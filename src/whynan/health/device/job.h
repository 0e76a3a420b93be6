#pragma once

#include <cstddef>

#include "whynan/health/device/tally.h"
#include "whynan/health/vector_recipe.h"

// What one launch is told, and what it leaves behind.
//
// A probe looks at the tensors of one op. It scans some of them, and if it meets a non-finite value it goes
// on to examine them all, since nobody can once the result arrives.
namespace whynan::device {

inline constexpr int kMaxSubjects = 12;  // tensors in a probe
inline constexpr int kMaxParts = 32;     // tensors in a launch
inline constexpr int kMaxAxes = 72;
inline constexpr int kMaxBlocks = 4096;
inline constexpr int kPackBytes = 16;

enum class Depth : uint8_t { kNone, kCheck, kSummary, kExamination };

struct Reading {
  Depth depth = Depth::kNone;
  Extremes extremes;       // at kCheck
  Tally tally;             // beyond it
  uint64_t first_nan = 0;  // its bits, at kExamination
};

// An elementwise op's output and inputs at one index. A probe keeps the first of each pattern of classes.
inline constexpr int kWitnessed = 4;
inline constexpr int kPatterns = 1 << 2 * kWitnessed;
inline constexpr int kMaxWitnesses = 16;

struct Witness {
  int64_t position;
  uint64_t bits[kWitnessed];
};

// In host memory that the device writes to.
struct alignas(64) Result {
  uint32_t ready = 0;  // set last
  uint32_t witness_count = 0;
  Reading readings[kMaxSubjects];
  Witness witnesses[kMaxWitnesses];
};

struct Axis {
  int64_t extent;
  int64_t stride;
};

// A run of Job::axes, innermost first; empty for adjacent values.
struct Axes {
  uint8_t first = 0;
  uint8_t rank = 0;
};

// One tensor. A complex element is two values.
struct Part {
  const std::byte* lowest;
  const std::byte* data;
  int64_t stored;  // values, from `lowest` along `in_memory`; a broadcast one counts once
  int64_t count;   // values, from `data` along `by_index`
  Type type;
  Depth depth;
  uint8_t probe;
  bool packed;  // `in_memory` steps over aligned packs, not values
  Axes in_memory;
  Axes by_index;
  uint16_t blocks_end[2];  // for the scan and the examination: its blocks follow those of the part before
};

struct Probe {
  Result* result;
  uint8_t first_part;
  uint8_t parts;
  uint8_t scanned_parts;
  bool examines;
  bool is_small;      // one block examines it, within the scan's launch
  uint8_t witnessed;  // how many of its first parts an elementwise op lines up; the first is the output
  Axes broadcasts[kWitnessed];
};

// Passed by value, so that a launch needs no copy before it.
struct Job {
  int32_t part_count = 0;
  int32_t probe_count = 0;
  int32_t axis_count = 0;
  bool summarizes = false;
  void* vector = nullptr;  // device memory for `recipe`, filled from the first part
  VectorRecipe recipe;
  Probe probes[kMaxParts];
  Part parts[kMaxParts];
  Axis axes[kMaxAxes];

  [[nodiscard]] WHYNAN_SHARED int blocks(int phase, int parts_counted) const {
    return parts_counted == 0 ? 0 : parts[parts_counted - 1].blocks_end[phase];
  }
};
static_assert(sizeof(Job) + sizeof(void*) <= 4096, "the limit on a kernel's arguments");

inline constexpr int kScanning = 0;
inline constexpr int kExamining = 1;

// Device memory that one stream's launches use in turn. It starts as zeros, and each launch leaves the
// counters and the patterns so.
struct Workspace {
  uint32_t blocks_done[kMaxParts];
  uint32_t parts_done[kMaxParts];
  uint32_t found[kMaxParts];
  uint32_t wants_examination[kMaxParts];
  uint64_t patterns[kMaxParts][kPatterns];  // the complement of the first position, or 0
  Extremes extremes[kMaxBlocks];
  Tally tallies[kMaxBlocks];
};

}  // namespace whynan::device
