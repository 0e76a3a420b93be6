#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

// TFRecord framing: length, its checksum, the payload, its checksum.
namespace whynan {

void append_frame(std::string& out, std::string_view payload);

// What goes before and after a payload in two parts, so that a large one need not be copied.
std::pair<std::string, std::string> frame_ends(std::string_view head, std::string_view tail);

class FrameReader {
 public:
  enum class Damage { kNone, kTorn, kBadChecksum };

  explicit FrameReader(std::string_view bytes) : bytes_(bytes) {}

  // The next payload; nothing at the end or at the first damage.
  std::optional<std::string_view> next();
  [[nodiscard]] Damage damage() const { return damage_; }
  // Where the frame last returned, or the damage, begins.
  [[nodiscard]] size_t offset() const { return offset_; }

 private:
  std::string_view bytes_;
  size_t offset_ = 0;
  size_t next_offset_ = 0;
  Damage damage_ = Damage::kNone;
};

}  // namespace whynan
