#pragma once

#include "whynan/health/device/job.h"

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

// What one load brings in. It is kept as whole words, or each 8-bit value would take a register.
template <class Bits>
struct alignas(kPackBytes) Pack {
  using Word = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  static constexpr int kValues = kPackBytes / sizeof(Bits);
  static constexpr int kValuesInWord = sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1;

  WHYNAN_SHARED Word operator[](int index) const {
    return static_cast<Bits>(words[index / kValuesInWord] >> (index % kValuesInWord * 8 * sizeof(Bits)));
  }

  // The largest magnitude, which is past the reader's largest unless all the values are finite.
  [[nodiscard]] WHYNAN_SHARED Word top(const FloatReader<Word>& reader) const {
    Word most = 0;
    bool has_odd_nan = false;
    WHYNAN_UNROLL
    for (int index = 0; index < kValues; ++index) {
      most = larger(most, reader.magnitude((*this)[index]));
      if constexpr (sizeof(Bits) == 1) has_odd_nan |= reader.is_odd_nan((*this)[index]);
    }
    return has_odd_nan ? ~Word{0} : most;
  }

  Word words[kPackBytes / sizeof(Word)];
};

// Hands the lane's stored values to `visit`, as packs where it can.
template <class Bits, int kInFlight, class Visit>
WHYNAN_SHARED void visit_stored(const Job& job, const Part& part, Lane lane, Visit& visit) {
  using Packed = Pack<Bits>;
  constexpr int64_t kSize = sizeof(Bits);
  int64_t head = 0;
  int64_t packs = part.packed ? part.stored / Packed::kValues : 0;
  if (part.in_memory.rank == 0) {
    const auto to_boundary = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(part.lowest) % kPackBytes);
    head = smaller(part.stored, to_boundary / kSize);
    packs = (part.stored - head) / Packed::kValues;
  }
  const std::byte* start = part.lowest + head * kSize;
  for (int64_t index = lane.first; index < packs; index += kInFlight * lane.lanes) {
    // Several loads are under way before the first is used.
    Packed loaded[kInFlight];
    WHYNAN_UNROLL
    for (int turn = 0; turn < kInFlight; ++turn) {
      const int64_t at = index + turn * lane.lanes;
      if (at < packs) loaded[turn] = load<Packed>(start + offset_of(job, part.in_memory, kPackBytes, at));
    }
    WHYNAN_UNROLL
    for (int turn = 0; turn < kInFlight; ++turn) {
      if (index + turn * lane.lanes < packs) visit(loaded[turn]);
    }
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
    WHYNAN_UNROLL
    for (int index = 0; index < Pack<Bits>::kValues; ++index) (*this)(pack[index]);
  }

  static WHYNAN_SHARED Extremes run(const Job& job, const Part& part, Lane lane) {
    Checker checker{FloatReader<Word>(part.type)};
    visit_stored<Bits, 4>(job, part, lane, checker);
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
    if (pack.top(reader) <= reader.largest()) {
      WHYNAN_UNROLL
      for (int index = 0; index < Pack<Bits>::kValues; ++index) counter.add_finite(pack[index]);
      return;
    }
    WHYNAN_UNROLL
    for (int index = 0; index < Pack<Bits>::kValues; ++index) counter.add(pack[index]);
  }

  static WHYNAN_SHARED Tally run(const Job& job, const Part& part, Lane lane) {
    Summarizer summarizer{FloatReader<Word>(part.type)};
    visit_stored<Bits, 2>(job, part, lane, summarizer);
    return summarizer.counter.tally();
  }

  FloatReader<Word> reader;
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
