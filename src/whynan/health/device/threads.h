#pragma once

#include "whynan/health/device/job.h"
#include "whynan/health/device/pack.h"

// What one thread does with its share of a tensor.
namespace whynan::device {

// A thread takes every `lanes`-th item, so that neighbours read adjacent memory.
struct Lane {
  int64_t first;
  int64_t lanes;
};

WHYNAN_SHARED int64_t offset_of(const Job& job, Axes axes, int64_t item_size, int64_t position) {
  if (axes.rank == 0) return position * item_size;
  const Axis* axis = job.axes + axes.first;
  int64_t offset = 0;
  WHYNAN_NO_UNROLL
  for (int inner = 1; inner < axes.rank; ++inner, ++axis) {
    const int64_t outer = position / axis->extent;
    offset += (position - outer * axis->extent) * axis->stride;
    position = outer;
  }
  return offset + position * axis->stride;
}

template <class T>
WHYNAN_SHARED T load(const std::byte* at) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(at);
#else
  T value;
  memcpy(&value, at, sizeof value);
  return value;
#endif
}

WHYNAN_SHARED uint64_t load_value(const Job& job, const Part& part, Axes axes, int64_t position) {
  const std::byte* at = part.data + offset_of(job, axes, part.type.size, position);
  if (part.type.size == 1) return load<uint8_t>(at);
  if (part.type.size == 2) return load<uint16_t>(at);
  return part.type.size == 4 ? load<uint32_t>(at) : load<uint64_t>(at);
}

// Several loads are under way before the first is used.
template <class Packed, int kInFlight, class Address, class Visit>
WHYNAN_SHARED void visit_packs(int64_t packs, Lane lane, const Address& address_of, Visit& visit) {
  for (int64_t index = lane.first; index < packs; index += kInFlight * lane.lanes) {
    Packed loaded[kInFlight];
    WHYNAN_UNROLL
    for (int turn = 0; turn < kInFlight; ++turn) {
      if (const int64_t at = index + turn * lane.lanes; at < packs)
        loaded[turn] = load<Packed>(address_of(at));
    }
    WHYNAN_UNROLL
    for (int turn = 0; turn < kInFlight; ++turn) {
      if (index + turn * lane.lanes < packs) visit(loaded[turn]);
    }
  }
}

// Hands the lane's stored values to `visit`, as packs where it can.
template <class Bits, class Visit>
WHYNAN_SHARED void visit_stored(const Job& job, const Part& part, Lane lane, Visit& visit) {
  using Packed = Pack<Bits>;
  constexpr int64_t kSize = sizeof(Bits);
  int64_t head = 0;
  int64_t packs = part.packed ? part.stored / Packed::kValues : 0;
  if (part.in_memory.rank == 0) {
    const auto to_boundary = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(part.lowest) % kPackBytes);
    head = smaller(part.stored, to_boundary / kSize);
    packs = (part.stored - head) / Packed::kValues;
    const std::byte* start = part.lowest + head * kSize;
    visit_packs<Packed, 4>(
        packs, lane, [&](int64_t at) { return start + at * kPackBytes; }, visit);
  } else {
    // Apart, since the divisions would fill the loop above with code that it skips.
    const auto address_of = [&](int64_t at) {
      return part.lowest + offset_of(job, part.in_memory, kPackBytes, at);
    };
    visit_packs<Packed, 2>(packs, lane, address_of, visit);
  }
  const int64_t in_packs = packs * Packed::kValues;
  for (int64_t index = lane.first; index < part.stored - in_packs; index += lane.lanes) {
    const int64_t at = offset_of(job, part.in_memory, kSize, index < head ? index : index + in_packs);
    visit(typename Packed::Word{load<Bits>(part.lowest + at)});
  }
}

template <class Bits>
struct Checker {
  using Word = typename Pack<Bits>::Word;

  WHYNAN_SHARED void operator()(Word bits) {
    const Class kind = reader.class_of(bits);
    found |= 1U << kind;
    if (kind == kFiniteClass) top = larger(top, reader.magnitude(bits));
  }
  WHYNAN_SHARED void operator()(const Pack<Bits>& pack) {
    if (const Word most = pack.top(reader); most <= reader.largest()) {
      found |= 1U << kFiniteClass;
      top = larger(top, most);
      return;
    }
    pack.for_each(*this);
  }

  static WHYNAN_SHARED Extremes run(const Job& job, const Part& part, Lane lane) {
    Checker checker{FloatReader<Word>(part.type)};
    visit_stored<Bits>(job, part, lane, checker);
    constexpr uint32_t kFinite = 1U << kFiniteClass;
    const bool has_finite = (checker.found & kFinite) != 0;
    return {has_finite ? checker.reader.key_of_magnitude(checker.top) : 0, checker.found & ~kFinite};
  }

  FloatReader<Word> reader;
  Word top = 0;
  uint32_t found = 0;
};

template <class Bits>
struct Summarizer {
  using Word = typename Pack<Bits>::Word;

  WHYNAN_SHARED void operator()(Word bits) { counter.add(bits); }
  WHYNAN_SHARED void operator()(const Pack<Bits>& pack) {
    if constexpr (sizeof(Bits) < 8) {
      if (packs.add(pack, counter)) return;
    }
    pack.for_each(*this);
  }

  static WHYNAN_SHARED Tally run(const Job& job, const Part& part, Lane lane) {
    Summarizer summarizer{FloatReader<Word>(part.type), PackCounter<Bits>(part.type)};
    visit_stored<Bits>(job, part, lane, summarizer);
    if constexpr (sizeof(Bits) < 8) summarizer.packs.finish(summarizer.reader, summarizer.counter);
    return summarizer.counter.tally();
  }

  FloatReader<Word> reader;
  PackCounter<Bits> packs;
  Counter<FloatReader<Word>, sizeof(Bits) == 8> counter{reader};
};

// A format is data, so there is one kernel for each width.
template <template <class> class Scanner>
WHYNAN_SHARED auto scan_floats(const Job& job, const Part& part, Lane lane) {
  if (part.type.size == 1) return Scanner<uint8_t>::run(job, part, lane);
  if (part.type.size == 2) return Scanner<uint16_t>::run(job, part, lane);
  if (part.type.size == 4) return Scanner<uint32_t>::run(job, part, lane);
  return Scanner<uint64_t>::run(job, part, lane);
}

template <class Counting>
WHYNAN_SHARED Tally count_by_index(const Job& job, const Part& part, Lane lane, Counting counter) {
  int64_t first[3] = {kNowhere, kNowhere, kNowhere};
  for (int64_t position = lane.first; position < part.count; position += lane.lanes) {
    const Class kind = counter.add(load_value(job, part, part.by_index, position));
    WHYNAN_UNROLL
    for (int bad = 0; bad < 3; ++bad) first[bad] = kind == bad ? smaller(first[bad], position) : first[bad];
  }
  Tally tally = counter.tally();
  WHYNAN_UNROLL
  for (int bad = 0; bad < 3; ++bad) tally.first[bad] = first[bad];
  return tally;
}

// The summary of any type, one value at a time, with the first position of each class.
WHYNAN_SHARED Tally examine_values(const Job& job, const Part& part, Lane lane) {
  using Floats = FloatReader<uint64_t>;
  if (part.type.kind != DTypeKind::kFloat)
    return count_by_index(job, part, lane, Counter<IntegerReader, false>(IntegerReader(part.type)));
  return count_by_index(job, part, lane, Counter<Floats, true>(Floats(part.type)));
}

// Calls note(pattern, position) at least for the lane's first index of each pattern with a non-finite value.
// A pattern has two bits for each witnessed part, the output's highest.
template <class Note>
WHYNAN_SHARED void find_patterns(const Job& job, const Probe& probe, Lane lane, const Note& note) {
  const Part* parts = job.parts + probe.first_part;
  int previous = -1;
  for (int64_t position = lane.first; position < parts[0].count; position += lane.lanes) {
    int pattern = 0;
    bool is_finite = true;
    for (int index = 0; index < probe.witnessed; ++index) {
      const Part& part = parts[index];
      const uint64_t bits = load_value(job, part, probe.broadcasts[index], position);
      // All that matters of an integer is which way it makes a select go.
      int code = bits != 0 ? 1 : 0;
      if (part.type.kind == DTypeKind::kFloat) {
        code = FloatReader<uint64_t>(part.type).class_of(bits);
        is_finite = is_finite && code == kFiniteClass;
      }
      pattern |= code << 2 * (kWitnessed - 1 - index);
    }
    if (is_finite || pattern == previous) continue;
    note(pattern, position);
    previous = pattern;
  }
}

}  // namespace whynan::device
