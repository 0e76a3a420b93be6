#include "whynan/lineage/byte_set.h"

#include <algorithm>

namespace whynan {

std::optional<ByteSet> ByteSet::of(const TensorView& view, int64_t offset) {
  if (element_count(view.shape) == 0) return ByteSet();
  const Shape strides = strides_for(view, view.shape);
  std::vector<std::pair<int64_t, int64_t>> axes;  // a stride and a length
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] > 1 && strides[axis] != 0)
      axes.emplace_back(std::abs(strides[axis]), view.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t length = info(view.dtype).size;
  auto axis = axes.begin();
  for (; axis != axes.end() && axis->first <= length; ++axis) length += axis->first * (axis->second - 1);
  const int64_t low = offset + byte_range(view).low;
  std::vector<ByteRange> ranges{{low, low + length}};
  for (; axis != axes.end(); ++axis) {
    const size_t inner = ranges.size();
    if (axis->second > kMaxRanges / std::ssize(ranges)) return std::nullopt;
    for (int64_t step = 1; step < axis->second; ++step) {
      for (size_t index = 0; index < inner; ++index)
        ranges.push_back({ranges[index].low + step * axis->first, ranges[index].high + step * axis->first});
    }
  }
  return of(std::move(ranges));
}

ByteSet ByteSet::of(std::vector<ByteRange> ranges) {
  if (!std::ranges::is_sorted(ranges, {}, &ByteRange::low)) std::ranges::sort(ranges, {}, &ByteRange::low);
  size_t kept = 0;
  for (const ByteRange range : ranges) {
    if (kept > 0 && range.low <= ranges[kept - 1].high) {
      ranges[kept - 1].high = std::max(ranges[kept - 1].high, range.high);
    } else if (range.low < range.high) {
      ranges[kept++] = range;
    }
  }
  ranges.resize(kept);
  ByteSet set;
  set.ranges_ = std::move(ranges);
  return set;
}

int64_t ByteSet::bytes() const {
  int64_t bytes = 0;
  for (const ByteRange& range : ranges_) bytes += range.high - range.low;
  return bytes;
}

std::span<const ByteRange> ByteSet::touching(ByteRange range) const {
  const auto first = std::ranges::upper_bound(ranges_, range.low, {}, &ByteRange::high);
  return {first, std::ranges::lower_bound(first, ranges_.end(), range.high, {}, &ByteRange::low)};
}

bool ByteSet::covers(ByteRange range) const {
  const auto first = std::ranges::upper_bound(ranges_, range.low, {}, &ByteRange::high);
  return first != ranges_.end() && first->low <= range.low && first->high >= range.high;
}

void ByteSet::add(const ByteSet& other) {
  std::vector<ByteRange> all(ranges_.size() + other.ranges_.size());
  std::ranges::merge(ranges_, other.ranges_, all.begin(), {}, &ByteRange::low, &ByteRange::low);
  *this = of(std::move(all));
}

void ByteSet::remove(const ByteSet& other) {
  std::vector<ByteRange> left;
  for (ByteRange range : ranges_) {
    for (const ByteRange& cut : other.touching(range)) {
      if (range.low < cut.low) left.push_back({range.low, cut.low});
      range.low = cut.high;
    }
    if (range.low < range.high) left.push_back(range);
  }
  ranges_ = std::move(left);
}

}  // namespace whynan
