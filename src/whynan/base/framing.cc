#include "whynan/base/framing.h"

#include <bit>
#include <cstdint>
#include <cstring>

#include "whynan/base/crc32c.h"

namespace whynan {
namespace {

static_assert(std::endian::native == std::endian::little, "frames are copied as little-endian words");

constexpr size_t kHeaderSize = sizeof(uint64_t) + sizeof(uint32_t);

uint32_t masked_crc(std::string_view head, std::string_view tail = {}) {
  return mask_crc32c(extend_crc32c(extend_crc32c(0, head), tail));
}

template <class Word>
std::string_view bytes_of(const Word& word) {
  return {reinterpret_cast<const char*>(&word), sizeof word};
}

template <class Word>
Word word_at(std::string_view bytes, size_t offset) {
  Word word;
  std::memcpy(&word, bytes.data() + offset, sizeof word);
  return word;
}

}  // namespace

std::pair<std::string, std::string> frame_ends(std::string_view head, std::string_view tail) {
  const uint64_t length = head.size() + tail.size();
  return {std::string(bytes_of(length)).append(bytes_of(masked_crc(bytes_of(length)))),
          std::string(bytes_of(masked_crc(head, tail)))};
}

void append_frame(std::string& out, std::string_view payload) {
  const auto [before, after] = frame_ends(payload, {});
  out.append(before).append(payload).append(after);
}

std::optional<std::string_view> FrameReader::next() {
  offset_ = next_offset_;
  const std::string_view rest = bytes_.substr(offset_);
  const auto stop = [&](Damage damage) {
    damage_ = damage;
    return std::nullopt;
  };
  if (rest.empty()) return std::nullopt;
  if (rest.size() < kHeaderSize + sizeof(uint32_t)) return stop(Damage::kTorn);
  const auto length = word_at<uint64_t>(rest, 0);
  if (word_at<uint32_t>(rest, sizeof length) != masked_crc(bytes_of(length)))
    return stop(Damage::kBadChecksum);
  if (length > rest.size() - kHeaderSize - sizeof(uint32_t)) return stop(Damage::kTorn);
  const std::string_view payload = rest.substr(kHeaderSize, length);
  if (word_at<uint32_t>(rest, kHeaderSize + length) != masked_crc(payload)) return stop(Damage::kBadChecksum);
  next_offset_ += kHeaderSize + length + sizeof(uint32_t);
  return payload;
}

}  // namespace whynan
