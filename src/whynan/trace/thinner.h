#pragma once

#include <chrono>
#include <vector>

#include "whynan/trace/allowance.h"
#include "whynan/trace/retention.h"

namespace whynan {

// Keeps one process's segments within its allowance. It knows where each stretch lies, so thinning only
// copies the frames of those that stay, a segment at a time.
class Thinner {
 public:
  enum class Occasion : uint8_t { kNewSegment, kTick };

  Thinner(std::filesystem::path folder, std::string process, int64_t cap);

  // Asked before each event. `unframed` counts the bytes that have not come to `add_bytes` yet.
  [[nodiscard]] bool is_stretch_over(int64_t step, size_t unframed) const;
  [[nodiscard]] bool is_segment_full() const { return segments_.back().bytes >= segment_bytes(); }
  void begin_segment(int number) { segments_.push_back({number}); }
  void begin_stretch(uint64_t sequence);
  void add_event(uint64_t sequence, int64_t step);
  void add_magnitude(uint32_t site, double largest);
  void add_bytes(size_t bytes);

  void keep_detail_near(uint64_t sequence);
  // Leaves the last segment alone, which may be partly in a buffer.
  std::error_code thin(Occasion occasion);

  [[nodiscard]] int64_t last_step() const { return step_; }
  [[nodiscard]] const Thinned& thinned() const { return thinned_; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Segment {
    int number = 0;
    size_t bytes = 0;
    std::vector<Stretch> stretches;

    [[nodiscard]] size_t wanted_bytes() const;
  };
  struct Peak {
    double magnitude = 0;
    uint64_t period = 0;
  };

  [[nodiscard]] size_t share() const { return cap_ / allowance_.writers; }
  [[nodiscard]] size_t segment_bytes() const;
  [[nodiscard]] size_t closed_bytes() const;
  Stretch& current() { return segments_.back().stretches.back(); }
  void survey();
  std::error_code merge(size_t first, size_t last);

  std::filesystem::path folder_;
  std::string process_;
  size_t cap_;
  Allowance allowance_;
  size_t shortest_stretch_ = 0;
  size_t longest_stretch_ = 0;
  Clock::time_point surveyed_;
  Clock::duration survey_time_{};
  std::vector<Segment> segments_{1};
  std::vector<uint64_t> findings_;  // in order
  std::vector<Peak> peaks_;         // by site
  Thinned thinned_;
  int64_t step_ = -1;
  uint64_t pieces_ = 0;  // the stretches that began inside that step
  uint64_t period_ = 0;  // counts steps and pieces
};

}  // namespace whynan
