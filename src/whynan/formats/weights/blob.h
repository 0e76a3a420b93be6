#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <optional>

#include "whynan/base/error.h"
#include "whynan/base/file.h"

struct inflate_state;

// Runs of bytes in a file, plain or deflated. No file stays open or mapped between reads.
namespace whynan::weights {

struct Source {
  std::filesystem::path path;
  std::optional<std::string> content;  // if it is in memory
};
using SourcePtr = std::shared_ptr<const Source>;

class OpenSource {
 public:
  explicit OpenSource(const Source& source);

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  void release_before(size_t offset) const;

 private:
  std::optional<MappedFile> mapped_;
  std::string_view bytes_;
};

struct Blob {
  enum Check : uint8_t { kNone, kZipCrc, kTensorFlowCrc };

  SourcePtr source;
  uint64_t offset = 0;
  uint64_t size = 0;  // once inflated
  std::optional<uint64_t> deflated_size;
  Check check = kNone;
  uint32_t checksum = 0;

  [[nodiscard]] uint64_t stored_size() const { return deflated_size.value_or(size); }
};

// From front to back. Everything throws Error for damage.
class BlobReader {
 public:
  explicit BlobReader(const Blob& blob);
  BlobReader(const BlobReader&) = delete;
  BlobReader& operator=(const BlobReader&) = delete;
  ~BlobReader();

  // These bytes last until the next call.
  std::string_view take(uint64_t count);
  // As `take`, but much inflated data goes to a temporary file instead of memory.
  std::string_view take_any_amount(uint64_t count);
  void skip(uint64_t count);
  // Compares the checksum, if there is one.
  void finish();

 private:
  std::string_view inflate(uint64_t count);

  const Blob& blob_;
  OpenSource file_;
  std::string_view rest_;  // of the stored bytes
  uint64_t position_ = 0;
  uint64_t released_ = 0;
  uint32_t crc_ = 0;
  std::unique_ptr<inflate_state> inflater_;
  std::string buffer_;
  std::optional<MappedFile> spilled_;
};

// What is handed over at once: enough for many threads, or less where it must be held in memory.
inline constexpr int64_t kMappedPieceBytes = int64_t{32} << 20;
inline constexpr int64_t kCopiedPieceBytes = int64_t{8} << 20;

// Reads a header's fields.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) throw Error("it ends within its header, as a download that was cut short does");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  template <class Number>
  Number number() {
    std::array<char, sizeof(Number)> bytes;
    std::ranges::copy(take(bytes.size()), bytes.begin());
    if (is_big_endian) std::ranges::reverse(bytes);
    return std::bit_cast<Number>(bytes);
  }
  [[nodiscard]] std::string_view rest() const { return rest_; }

  bool is_big_endian = false;

 private:
  std::string_view rest_;
};

}  // namespace whynan::weights
