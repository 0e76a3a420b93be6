#include "whynan/base/framing.h"

#include <gtest/gtest.h>

#include <vector>

namespace whynan {
namespace {

const std::vector<std::string> kPayloads = {"first", "", std::string(300, 'x')};

std::string framed() {
  std::string bytes;
  for (const std::string& payload : kPayloads) append_frame(bytes, payload);
  return bytes;
}

size_t count_intact(FrameReader& reader) {
  size_t count = 0;
  while (const auto payload = reader.next()) EXPECT_EQ(*payload, kPayloads.at(count++));
  return count;
}

TEST(Framing, ChecksumIsMaskedCrc32c) {
  std::string bytes;
  append_frame(bytes, "123456789");
  // CRC-32C's check value 0xE3069283, rotated by 15 and offset.
  EXPECT_EQ(bytes.substr(bytes.size() - 4), "\xE5\xB0\x8A\xC7");
}

TEST(Framing, AnyCutKeepsTheWholeFramesBeforeIt) {
  const std::string bytes = framed();
  for (size_t size = 0; size <= bytes.size(); ++size) {
    FrameReader reader(std::string_view(bytes).substr(0, size));
    EXPECT_EQ(count_intact(reader), size_t{size >= 21} + (size >= 37) + (size == bytes.size()));
    EXPECT_EQ(reader.damage(),
              reader.offset() == size ? FrameReader::Damage::kNone : FrameReader::Damage::kTorn);
  }
}

TEST(Framing, AnyFlippedBitIsNoticed) {
  for (size_t position = 0; position < framed().size(); ++position) {
    std::string bytes = framed();
    bytes[position] ^= 4;
    FrameReader reader(bytes);
    EXPECT_LT(count_intact(reader), kPayloads.size());
    EXPECT_EQ(reader.damage(), FrameReader::Damage::kBadChecksum);
  }
}

}  // namespace
}  // namespace whynan
