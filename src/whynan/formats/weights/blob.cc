#include "whynan/formats/weights/blob.h"

#include <fmt/core.h>
#include <isa-l/crc.h>
#include <isa-l/igzip_lib.h>
#include <unistd.h>

#include <cstdlib>

#include "whynan/base/crc32c.h"

namespace whynan::weights {
namespace {

constexpr uint64_t kMaxHeldBytes = uint64_t{64} << 20U;
constexpr uint64_t kMaxSpilledBytes = uint64_t{16} << 30U;
constexpr uint64_t kMaxInflaterInput = uint64_t{1} << 30U;  // ISA-L counts in 32 bits

uint8_t* as_input(std::string_view bytes) {
  return reinterpret_cast<uint8_t*>(const_cast<char*>(bytes.data()));
}

class TemporaryFile {
 public:
  TemporaryFile() {
    std::error_code ignored;
    path_ = std::filesystem::temp_directory_path(ignored) / "whynan-XXXXXX";
    const int descriptor = mkstemp(path_.data());
    if (descriptor < 0) throw Error(fmt::format("the temporary file {} cannot be made", path_));
    close(descriptor);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { unlink(path_.c_str()); }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace

OpenSource::OpenSource(const Source& source) {
  bytes_ = source.content ? std::string_view(*source.content) : mapped_.emplace(source.path).bytes();
}

void OpenSource::release_before(size_t offset) const {
  if (mapped_) mapped_->release_before(offset);
}

BlobReader::BlobReader(const Blob& blob) : blob_(blob), file_(*blob.source) {
  const std::string_view bytes = file_.bytes();
  if (blob.offset > bytes.size() || blob.stored_size() > bytes.size() - blob.offset)
    throw Error("the file has become shorter since it was opened");
  rest_ = bytes.substr(blob.offset, blob.stored_size());
  if (!blob.deflated_size) return;
  inflater_ = std::make_unique<inflate_state>();
  isal_inflate_init(inflater_.get());
}

BlobReader::~BlobReader() = default;

std::string_view BlobReader::take(uint64_t count) {
  if (count > blob_.size - position_) throw Error("its data ends early");
  if (const uint64_t done = blob_.stored_size() - rest_.size(); done - released_ >= kMappedPieceBytes) {
    file_.release_before(blob_.offset + done);
    released_ = done;
  }
  position_ += count;
  const std::string_view taken = inflater_ ? inflate(count) : rest_.substr(0, count);
  if (!inflater_) rest_.remove_prefix(count);
  if (blob_.check == Blob::kZipCrc) crc_ = crc32_gzip_refl(crc_, as_input(taken), taken.size());
  if (blob_.check == Blob::kTensorFlowCrc) crc_ = extend_crc32c(crc_, taken);
  return taken;
}

std::string_view BlobReader::inflate(uint64_t count) {
  buffer_.resize(count);
  inflate_state& state = *inflater_;
  state.next_out = as_input(buffer_);
  state.avail_out = static_cast<uint32_t>(count);
  while (state.avail_out > 0) {
    const auto offered = static_cast<uint32_t>(std::min(rest_.size(), kMaxInflaterInput));
    const uint32_t wanted = state.avail_out;
    state.next_in = as_input(rest_);
    state.avail_in = offered;
    const int status = isal_inflate(&state);
    if (status != ISAL_DECOMP_OK || (state.avail_in == offered && state.avail_out == wanted))
      throw Error("its compressed data is damaged, or shorter than declared");
    rest_.remove_prefix(offered - std::min(state.avail_in, offered));
  }
  return buffer_;
}

std::string_view BlobReader::take_any_amount(uint64_t count) {
  if (!inflater_ || count <= kMaxHeldBytes) return take(count);
  if (count > kMaxSpilledBytes) {
    throw Error(fmt::format("it must be inflated whole, and is past the limit of {} GiB for that",
                            kMaxSpilledBytes >> 30U));
  }
  const TemporaryFile file;
  for (uint64_t done = 0; done < count; done += kCopiedPieceBytes)
    append_or_throw(file.path(), {take(std::min<uint64_t>(count - done, kCopiedPieceBytes))});
  return spilled_.emplace(file.path()).bytes();
}

void BlobReader::skip(uint64_t count) {
  if (!inflater_) {
    take(count);
    return;
  }
  for (uint64_t done = 0; done < count; done += kCopiedPieceBytes)
    take(std::min<uint64_t>(count - done, kCopiedPieceBytes));
}

void BlobReader::finish() {
  if (blob_.check == Blob::kNone) return;
  skip(blob_.size - position_);
  if ((blob_.check == Blob::kTensorFlowCrc ? mask_crc32c(crc_) : crc_) != blob_.checksum)
    throw Error("its data does not match its checksum");
}

}  // namespace whynan::weights
