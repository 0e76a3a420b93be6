#pragma once

#include <bit>

#include "whynan/health/device/job.h"

// The floats that one load brings in. A GPU has time for some 80 integer instructions on each load, so these
// work on whole words where they can.
namespace whynan::device {

WHYNAN_SHARED uint32_t count_ones(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

template <class Bits>
struct alignas(kPackBytes) Pack {
  using Word = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr int kWords = kPackBytes / sizeof(Word);
  static constexpr int kValues = kPackBytes / sizeof(Bits);
  static constexpr int kValuesInWord = kValues / kWords;
  // `value * kRepeat` has the value in every place of a word.
  static constexpr Word kRepeat = ~Word{0} / std::numeric_limits<Bits>::max();
  static constexpr Word kTopBits = kRepeat << (kWidth - 1);

  // For packs with a non-finite value, and for float64. It is not unrolled further, to keep the code short.
  template <class Visit>
  WHYNAN_SHARED void for_each(Visit& visit) const {
    WHYNAN_UNROLL
    for (const Word word : words) {
      WHYNAN_NO_UNROLL
      for (int place = 0; place < kValuesInWord; ++place)
        visit(Word{static_cast<Bits>(word >> place * kWidth)});
    }
  }

  [[nodiscard]] WHYNAN_SHARED bool has_negative_zero() const {
    Word found = 0;
    WHYNAN_UNROLL
    for (const Word word : words) found |= word & ~((word & ~kTopBits) + ~kTopBits);
    return (found & kTopBits) != 0;
  }

  // The largest magnitude, which is past the reader's largest unless all the values are finite.
  [[nodiscard]] WHYNAN_SHARED Word top(const FloatReader<Word>& reader) const {
    if (sizeof(Bits) == 1 && reader.has_odd_nan() && has_negative_zero()) return ~Word{0};
    Word top = 0;
    WHYNAN_UNROLL
    for (int place = 0; place < kValuesInWord; ++place) {
      Word most = 0;
      WHYNAN_UNROLL
      for (const Word word : words) most = larger(most, word & reader.magnitude(~Word{0}) << place * kWidth);
      top = larger(top, most >> place * kWidth);
    }
    return top;
  }

  Word words[kWords];
};

// Adds packs of finite values, of up to 32 bits, to a Counter.
//
// Adding (sign bit - bound) to a magnitude sets its sign bit if it is at least the bound. So one addition
// compares all the values in a word.
template <class Bits>
class PackCounter {
 public:
  WHYNAN_SHARED explicit PackCounter(Type type) {
    const FloatFormat format = float_format(type.dtype);
    const auto mask = static_cast<uint32_t>(format.magnitude_mask());
    to_non_finite_ = static_cast<uint32_t>((mask - format.largest_finite()) * Packed::kRepeat);
    to_normal_ = static_cast<uint32_t>((format.sign_bit() - format.smallest_normal()) * Packed::kRepeat);
    has_sign_ = format.has_sign();
    has_odd_nan_ = format.specials == Specials::kNegativeZeroNan;
    shift_ = 11 - format.exponent_bits;
    kept_ = 1U << 31U | mask << kBelow >> shift_;
    rebias_ = FloatReader<uint32_t>(type).rebias();
  }

  // False, with nothing added, if the values have to be taken one by one.
  template <class Counter>
  WHYNAN_SHARED bool add(const Pack<Bits>& pack, Counter& counter) {
    constexpr uint32_t kSigns = Packed::kTopBits;
    uint32_t non_finite = 0, not_zero = 0, normal = 0, negative = 0;
    WHYNAN_UNROLL
    for (int index = 0; index < Packed::kWords; ++index) {
      const uint32_t magnitudes = pack.words[index] & ~kSigns;
      const uint32_t above_zero = (magnitudes + ~kSigns) & kSigns;
      non_finite |= magnitudes + to_non_finite_;
      // Each word has a bit of its own in each place, so that one count serves them all.
      not_zero += above_zero >> index;
      negative += (above_zero & pack.words[index]) >> index;
      normal += ((magnitudes + to_normal_) & kSigns) >> index;
    }
    if ((non_finite & kSigns) != 0) return false;
    if (sizeof(Bits) == 1 && (!has_sign_ || (has_odd_nan_ && pack.has_negative_zero()))) return false;
    not_zero = count_ones(not_zero);
    counter.add_counts(Packed::kValues, count_ones(negative), Packed::kValues - not_zero,
                       not_zero - count_ones(normal), value_of(pack.words[0]));
    WHYNAN_UNROLL
    for (const uint32_t word : pack.words) {
      WHYNAN_UNROLL
      for (int place = 0; place < Packed::kValuesInWord; ++place) {
        const uint32_t aligned = word << place * Packed::kWidth;
        least_ = smaller(least_, aligned);
        most_ = larger(most_, aligned);
        most_signed_ = larger(most_signed_, static_cast<int32_t>(aligned));
        counter.add_to_sums(value_of(aligned));
      }
    }
    return true;
  }

  template <class Counter>
  WHYNAN_SHARED void finish(const FloatReader<uint32_t>& reader, Counter& counter) const {
    if (least_ > most_) return;
    counter.add_to_range(reader.key(least_ >> kBelow));
    counter.add_to_range(reader.key(most_ >> kBelow));
    counter.add_to_range(reader.key(static_cast<uint32_t>(most_signed_) >> kBelow));
  }

 private:
  using Packed = Pack<Bits>;
  static constexpr int kBelow = Packed::kWidth < 32 ? 32 - Packed::kWidth : 0;

  // Of the value in a word's top bits. See FloatReader::value.
  [[nodiscard]] WHYNAN_SHARED double value_of(uint32_t aligned) const {
    const uint32_t high = static_cast<uint32_t>(static_cast<int32_t>(aligned) >> shift_) & kept_;
    const uint32_t low = kBelow == 0 ? aligned << (32 - shift_) : 0;
    return double_with_bits(uint64_t{high} << 32U | low) * rebias_;
  }

  uint32_t to_non_finite_, to_normal_, kept_;
  int shift_;
  bool has_sign_, has_odd_nan_;
  double rebias_;
  // As bits, at the top of a word. The minimum is `most_` if any value is negative, and the maximum is
  // `most_signed_` if any is positive. Otherwise each is `least_`.
  uint32_t least_ = ~0U;
  uint32_t most_ = 0;
  int32_t most_signed_ = std::numeric_limits<int32_t>::min();
};

}  // namespace whynan::device
