#pragma once

#include <optional>
#include <span>
#include <vector>

#include "whynan/tensor/walk.h"

namespace whynan {

// Some bytes of a storage, as sorted ranges that do not touch. Its size does not grow with the storage's.
class ByteSet {
 public:
  static constexpr int64_t kMaxRanges = 1 << 16;

  // The elements of a view that starts at `offset`. Nothing if they lie in too many pieces.
  static std::optional<ByteSet> of(const TensorView& view, int64_t offset);
  // The ranges may overlap, and be in any order.
  static ByteSet of(std::vector<ByteRange> ranges);

  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  [[nodiscard]] std::span<const ByteRange> ranges() const { return ranges_; }
  [[nodiscard]] int64_t bytes() const;
  // The ranges that have a byte in `range`, uncut.
  [[nodiscard]] std::span<const ByteRange> touching(ByteRange range) const;
  [[nodiscard]] bool covers(ByteRange range) const;

  void add(const ByteSet& other);
  void remove(const ByteSet& other);

 private:
  std::vector<ByteRange> ranges_;
};

}  // namespace whynan
