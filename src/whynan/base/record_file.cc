#include "whynan/base/record_file.h"

#include <fmt/core.h>

namespace whynan {

RecordFile::RecordFile(std::filesystem::path path) : path_(std::move(path)) {
  try {
    file_ = std::make_unique<MappedFile>(path_);
    frames_ = FrameReader(file_->bytes());
  } catch (const Error& error) {
    damage_ = {error.what()};
  }
}

void RecordFile::stop(std::string_view reason, bool torn) {
  damage_ = {fmt::format("{} from byte {}: {}", path_.string(), frames_.offset(), reason), torn};
}

std::optional<std::string_view> RecordFile::next_payload() {
  constexpr size_t kMaxResident = size_t{32} << 20U;
  if (damage_) return std::nullopt;
  const std::optional<std::string_view> payload = frames_.next();
  if (frames_.offset() - released_ > kMaxResident) file_->release_before(released_ = frames_.offset());
  if (frames_.damage() == FrameReader::Damage::kTorn) stop("the last record is torn", true);
  if (frames_.damage() == FrameReader::Damage::kBadChecksum) stop("bad checksum");
  return payload;
}

}  // namespace whynan
