#pragma once

#include "whynan/health/device/threads.h"

#ifdef __CUDACC__
#define WHYNAN_RARE __host__ __device__ __noinline__
#else
#define WHYNAN_RARE inline
#endif

// The two kernels, as what one block of threads does. A Block is a GPU's, or a loop on the host:
//
//   kThreads
//   leads()              true on one thread
//   reduce(f)            merges f(thread) over the block; the leader has the result
//   agree(flag)          the leader's flag, on every thread
//   is_last(counter, n)  whether this is the last of n arrivals; it then sees what the others wrote
//   raise(cell, value)   an atomic maximum
//   publish()            the host sees this thread's earlier writes before its later ones
//
// Every thread of a block makes the same calls to those that wait: reduce, agree and is_last.
namespace whynan::device {

// Which of a part's blocks this is.
struct Share {
  int part;
  int first_block;
  int index;
  int count;
};

WHYNAN_SHARED Share share_of(const Job& job, int phase, int block) {
  int part = 0;
  while (job.parts[part].blocks_end[phase] <= block) ++part;
  const int first = job.blocks(phase, part);
  return {part, first, block - first, job.parts[part].blocks_end[phase] - first};
}

// Runs `work` on this block's lanes. True for the part's last block, whose leader then has the `total`.
template <class Block, class Partial, class Work>
WHYNAN_SHARED bool gather(Block& block, Workspace& space, Share share, Partial* partials, Partial& total,
                          const Work& work) {
  total = block.reduce([&](int thread) {
    return work(
        Lane{int64_t{share.index} * Block::kThreads + thread, int64_t{share.count} * Block::kThreads});
  });
  if (share.count == 1) return true;
  if (block.leads()) partials[share.first_block + share.index] = total;
  if (!block.is_last(space.blocks_done[share.part], share.count)) return false;
  total = block.reduce([&](int thread) {
    Partial some;
    for (int index = thread; index < share.count; index += Block::kThreads)
      some = merge(some, partials[share.first_block + index]);
    return some;
  });
  return true;
}

WHYNAN_SHARED Reading& reading_of(const Job& job, int part) {
  const Probe& probe = job.probes[job.parts[part].probe];
  return probe.result->readings[part - probe.first_part];
}

template <class Block>
WHYNAN_SHARED void announce(Block& block, Result& result) {
  block.publish();
  *static_cast<volatile uint32_t*>(&result.ready) = 1;
}

// In the order of their patterns, so those with a non-finite output come first.
WHYNAN_SHARED void keep_witnesses(const Job& job, const Probe& probe, uint64_t* patterns) {
  uint32_t count = 0;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    const uint64_t entry = patterns[pattern];
    if (entry == 0) continue;
    patterns[pattern] = 0;
    if (count == kMaxWitnesses) continue;
    const auto position = static_cast<int64_t>(~entry);
    Witness& witness = probe.result->witnesses[count++];
    witness.position = position;
    for (int index = 0; index < probe.witnessed; ++index)
      witness.bits[index] =
          load_value(job, job.parts[probe.first_part + index], probe.broadcasts[index], position);
  }
  probe.result->witness_count = count;
}

template <class Block>
WHYNAN_RARE void examine_share(Block& block, const Job& job, Workspace& space, Share share) {
  const Part& part = job.parts[share.part];
  const Probe& probe = job.probes[part.probe];
  uint64_t* patterns = space.patterns[part.probe];
  Tally tally;
  const bool is_done = gather(block, space, share, space.tallies, tally, [&](Lane lane) {
    if (share.part == probe.first_part && probe.witnessed > 0) {
      find_patterns(job, probe, lane, [&](int pattern, int64_t position) {
        block.raise(patterns[pattern], ~static_cast<uint64_t>(position));
      });
    }
    return examine_values(job, part, lane);
  });
  if (!is_done) return;
  if (block.leads()) {
    Reading& reading = reading_of(job, share.part);
    reading.depth = Depth::kExamination;
    reading.tally = tally;
    const int64_t nan = tally.first[kNanClass];
    reading.first_nan = nan == kNowhere ? 0 : load_value(job, part, part.by_index, nan);
    block.publish();
  }
  if (!block.is_last(space.parts_done[part.probe], probe.parts) || !block.leads()) return;
  if (probe.witnessed > 0) keep_witnesses(job, probe, patterns);
  announce(block, *probe.result);
}

WHYNAN_SHARED void write_vector(const Job& job, const VectorRecipe::Counts& counts) {
  for (int index = 0; index < job.recipe.size; ++index) {
    const double value = job.recipe.value(index, counts);
    if (job.recipe.is_float64) {
      static_cast<double*>(job.vector)[index] = value;
    } else {
      static_cast<float*>(job.vector)[index] = static_cast<float>(value);
    }
  }
}

// Both return the classes found.
WHYNAN_SHARED uint32_t report(const Job& job, int part, const Extremes& extremes) {
  Reading& reading = reading_of(job, part);
  reading.depth = Depth::kCheck;
  reading.extremes = extremes;
  const uint32_t found = extremes.found;
  if (part == 0) write_vector(job, {found & 1U, found >> 1U & 1U, found >> 2U & 1U});
  return found;
}

WHYNAN_SHARED uint32_t report(const Job& job, int part, const Tally& tally) {
  Reading& reading = reading_of(job, part);
  const Part& tensor = job.parts[part];
  reading.depth = tensor.type.kind == DTypeKind::kFloat ? Depth::kSummary : Depth::kExamination;
  reading.tally = tally;
  if (part == 0 && job.recipe.size > 0) {
    const int64_t times =
        reading.depth == Depth::kSummary && tensor.stored > 0 ? tensor.count / tensor.stored : 1;
    write_vector(job,
                 {tally.bad[0] * times, tally.bad[1] * times, tally.bad[2] * times, tally.negative * times,
                  tally.zero * times, (tally.finite - tally.negative - tally.zero) * times});
  }
  return tally.bad[0] + tally.bad[1] + tally.bad[2] > 0 ? 1 : 0;
}

template <class Block, class Partial, class Work>
WHYNAN_SHARED bool scan_share(Block& block, const Job& job, Workspace& space, Share share, Partial* partials,
                              const Work& work) {
  Partial total;
  if (!gather(block, space, share, partials, total, work)) return false;
  if (block.leads()) space.found[share.part] = report(job, share.part, total);
  return true;
}

// The first kernel. Without kSummarizes it takes only checks, and so needs fewer registers.
template <bool kSummarizes, class Block>
WHYNAN_SHARED void scan_block(Block& block, const Job& job, Workspace& space, int block_index) {
  const Share share = share_of(job, kScanning, block_index);
  const Part& part = job.parts[share.part];
  const Probe& probe = job.probes[part.probe];
  bool is_done = false;
  if (part.depth == Depth::kCheck) {
    is_done = scan_share(block, job, space, share, space.extremes,
                         [&](Lane lane) { return scan_floats<Checker>(job, part, lane); });
  } else if constexpr (kSummarizes) {
    is_done = scan_share(block, job, space, share, space.tallies, [&](Lane lane) {
      return part.type.kind == DTypeKind::kFloat ? scan_floats<Summarizer>(job, part, lane)
                                                 : examine_values(job, part, lane);
    });
  }
  if (!is_done) return;
  if (probe.scanned_parts > 1) {
    if (block.leads()) block.publish();
    if (!block.is_last(space.parts_done[part.probe], probe.scanned_parts)) return;
  }

  bool goes_on = false;
  if (block.leads()) {
    for (int index = probe.first_part; index < probe.first_part + probe.parts && probe.examines; ++index)
      goes_on = goes_on || (job.parts[index].depth != Depth::kNone && space.found[index] != 0);
    space.wants_examination[part.probe] = goes_on && !probe.is_small ? 1 : 0;
    if (!goes_on) announce(block, *probe.result);
  }
  if (!probe.is_small || !block.agree(goes_on)) return;
  for (int index = probe.first_part; index < probe.first_part + probe.parts; ++index)
    examine_share(block, job, space, {index, 0, 0, 1});
}

// The second kernel, for large tensors. It has nothing to do unless the first met a non-finite value.
template <class Block>
WHYNAN_SHARED void examine_block(Block& block, const Job& job, Workspace& space, int block_index) {
  const Share share = share_of(job, kExamining, block_index);
  if (space.wants_examination[job.parts[share.part].probe] != 0) examine_share(block, job, space, share);
}

}  // namespace whynan::device
