#include "whynan/trace/thinner.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/trace/run_folder.h"

namespace whynan {
namespace {

// These bound the memory of the index, and the time that one rewrite holds up the program.
constexpr size_t kMaxStretches = 8192;
constexpr size_t kLeastStretchBytes = 1024;
constexpr size_t kMaxStretchBytes = size_t{16} << 20U;
constexpr size_t kMaxSegmentBytes = size_t{4} << 20U;
constexpr size_t kMaxNeighbours = 2;
constexpr size_t kMaxKeptFindings = 256;
constexpr uint32_t kMaxFollowedSites = 1 << 22;
constexpr double kPeakDecay = 0.9;  // in each step

}  // namespace

Thinner::Thinner(std::filesystem::path folder, std::string process, int64_t cap)
    : folder_(std::move(folder)), process_(std::move(process)), cap_(static_cast<size_t>(cap)) {}

size_t Thinner::Segment::wanted_bytes() const {
  size_t wanted = 0;
  for (const Stretch& stretch : stretches) wanted += stretch.is_wanted ? stretch.bytes : 0;
  return wanted;
}

size_t Thinner::segment_bytes() const {
  return std::clamp(share() / 32, 4 * kLeastStretchBytes, kMaxSegmentBytes);
}

size_t Thinner::closed_bytes() const {
  size_t bytes = 0;
  for (const Segment& segment : segments_) bytes += segment.bytes;
  return bytes - segments_.back().bytes;
}

bool Thinner::is_stretch_over(int64_t step, size_t unframed) const {
  if (segments_.back().stretches.empty()) return true;
  const size_t bytes = segments_.back().stretches.back().bytes + unframed;
  if (step <= step_ && pieces_ == 0 && bytes < longest_stretch_) return false;
  return bytes >= shortest_stretch_;
}

void Thinner::begin_stretch(uint64_t sequence) {
  if (step_ < 0) survey();
  segments_.back().stretches.push_back({.first_sequence = sequence});
}

void Thinner::add_event(uint64_t sequence, int64_t step) {
  Stretch& stretch = current();
  if (step > step_) {
    // Counted from step 1, since those are the steps that are summarised in full.
    const auto passed = static_cast<uint64_t>(step_ - 1) ^ static_cast<uint64_t>(step - 1);
    stretch.rank = std::max(stretch.rank, static_cast<int>(std::bit_width(passed)));
    step_ = step;
    pieces_ = 0;
    ++period_;
  } else if (stretch.events == 0) {
    stretch.rank = std::countr_zero(++pieces_) + 1;
    ++period_;
  }
  stretch.last_sequence = sequence;
  ++stretch.events;
}

void Thinner::add_magnitude(uint32_t site, double largest) {
  if (site >= kMaxFollowedSites) return;
  if (site >= peaks_.size()) peaks_.resize(site + 1);
  Peak& peak = peaks_[site];
  if (std::exchange(peak.period, period_) != period_) peak.magnitude *= kPeakDecay;
  if (largest <= peak.magnitude) return;
  if (peak.magnitude > 0) current().jump = std::max(current().jump, largest / peak.magnitude);
  peak.magnitude = largest;
}

void Thinner::add_bytes(size_t bytes) {
  current().bytes += bytes;
  segments_.back().bytes += bytes;
}

void Thinner::keep_detail_near(uint64_t sequence) {
  const auto place = std::lower_bound(findings_.begin(), findings_.end(), sequence);
  if (place == findings_.end() || *place != sequence) findings_.insert(place, sequence);
  if (findings_.size() <= kMaxKeptFindings) return;
  // Of the two that are nearest each other, the earlier can stand for both.
  size_t nearest = 1;
  for (size_t at = 2; at < findings_.size(); ++at) {
    if (findings_[at] - findings_[at - 1] <= findings_[nearest] - findings_[nearest - 1]) nearest = at;
  }
  findings_.erase(findings_.begin() + static_cast<ptrdiff_t>(nearest));
}

void Thinner::survey() {
  const Clock::time_point start = Clock::now();
  allowance_ = claim_allowance(folder_, process_, cap_, thinned_);
  surveyed_ = Clock::now();
  survey_time_ = surveyed_ - start;
  shortest_stretch_ = std::max(share() / kMaxStretches, kLeastStretchBytes);
  longest_stretch_ = std::min(share() / 16, kMaxStretchBytes);
}

std::error_code Thinner::thin(Occasion occasion) {
  // A folder of many ranks on a network is slow to list, so that gets a small part of the time.
  const int patience = occasion == Occasion::kTick ? 1000 : 10;
  if (Clock::now() - surveyed_ >= patience * survey_time_) survey();
  if (closed_bytes() <= allowance_.bytes) return {};

  std::vector<Stretch*> closed;
  for (size_t index = 0; index + 1 < segments_.size(); ++index) {
    for (Stretch& stretch : segments_[index].stretches) closed.push_back(&stretch);
  }
  choose_stretches(closed, findings_, allowance_.bytes);
  while (closed_bytes() > allowance_.bytes) {
    const auto spare = [](const Segment& one) { return one.bytes - one.wanted_bytes(); };
    const auto emptiest =
        std::max_element(segments_.begin(), segments_.end() - 1,
                         [&](const Segment& a, const Segment& b) { return spare(a) < spare(b); });
    // Small neighbours come along, so that the files stay few.
    const auto index = static_cast<size_t>(emptiest - segments_.begin());
    size_t first = index;
    size_t last = index;
    size_t bytes = emptiest->wanted_bytes();
    const auto joins = [&](const Segment& other) {
      const size_t joined = bytes + other.wanted_bytes();
      if (bytes == 0 || joined > segment_bytes()) return false;
      bytes = joined;
      return true;
    };
    while (first > 0 && index - first < kMaxNeighbours && joins(segments_[first - 1])) --first;
    while (last + 2 < segments_.size() && last - index < kMaxNeighbours && joins(segments_[last + 1])) ++last;
    if (const std::error_code error = merge(first, last)) return error;
  }
  return {};
}

// What stays takes the place of the last of them before the others go. So a reader that goes by their names
// misses none of it, and neither does a kill.
std::error_code Thinner::merge(size_t first, size_t last) {
  Segment merged{segments_[last].number};
  std::string frames;
  int64_t dropped = 0;
  for (size_t index = first; index <= last; ++index) {
    std::optional<MappedFile> file;
    try {
      file.emplace(segment_path(folder_, process_, segments_[index].number));
    } catch (const Error&) {  // the user may delete any segment
    }
    size_t offset = 0;
    for (const Stretch& stretch : segments_[index].stretches) {
      if (stretch.is_wanted && file && file->bytes().size() == segments_[index].bytes) {
        frames += file->bytes().substr(offset, stretch.bytes);
        merged.stretches.push_back(stretch);
      } else {
        dropped += stretch.events;
      }
      offset += stretch.bytes;
    }
  }
  merged.bytes = frames.size();
  const size_t end = frames.empty() ? last + 1 : last;
  if (!frames.empty()) {
    const std::filesystem::path path = segment_path(folder_, process_, merged.number);
    if (const std::error_code error = replace_file(path, process_, frames)) return error;
    segments_[last] = std::move(merged);
  }
  std::error_code failure;
  for (size_t index = first; index < end && !failure; ++index)
    std::filesystem::remove(segment_path(folder_, process_, segments_[index].number), failure);
  segments_.erase(segments_.begin() + static_cast<ptrdiff_t>(first),
                  segments_.begin() + static_cast<ptrdiff_t>(end));
  thinned_.events += dropped;
  return failure;
}

}  // namespace whynan
