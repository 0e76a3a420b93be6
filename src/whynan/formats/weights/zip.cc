#include "whynan/formats/weights/zip.h"

#include <fmt/core.h>
#include <zip.h>

#include <utility>

namespace whynan::weights {
namespace {

// Deflate cannot do better, so a member that claims more is lying.
constexpr uint64_t kMaxInflation = 1032;

// libzip does not tell where a member's data lies, which mapping it needs. So it reads through this, which
// notes where it last did.
struct WatchedBytes {
  std::string_view bytes;
  uint64_t position = 0;
  uint64_t last_read = 0;
  zip_error_t error{};
};

zip_int64_t serve(void* context, void* data, zip_uint64_t length, zip_source_cmd_t command) {
  WatchedBytes& file = *static_cast<WatchedBytes*>(context);
  switch (command) {
    case ZIP_SOURCE_READ: {
      file.last_read = file.position;
      const size_t count = file.bytes.copy(static_cast<char*>(data), length, file.position);
      file.position += count;
      return static_cast<zip_int64_t>(count);
    }
    case ZIP_SOURCE_SEEK: {
      const zip_int64_t target =
          zip_source_seek_compute_offset(file.position, file.bytes.size(), data, length, &file.error);
      if (target < 0) return -1;
      file.position = target;
      return 0;
    }
    case ZIP_SOURCE_TELL:
      return static_cast<zip_int64_t>(file.position);
    case ZIP_SOURCE_STAT: {
      auto* status = static_cast<zip_stat_t*>(data);
      zip_stat_init(status);
      status->size = file.bytes.size();
      status->valid = ZIP_STAT_SIZE;
      return sizeof *status;
    }
    case ZIP_SOURCE_ERROR:
      return zip_error_to_data(&file.error, data, length);
    case ZIP_SOURCE_SUPPORTS:
      return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN:
      file.position = 0;
      return 0;
    default:
      return 0;
  }
}

using Archive = std::unique_ptr<zip_t, void (*)(zip_t*)>;

Archive open_archive(WatchedBytes& file) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_function_create(serve, &file, &error);
  Archive archive(source == nullptr ? nullptr : zip_open_from_source(source, ZIP_RDONLY, &error),
                  zip_discard);
  if (archive) return archive;
  zip_source_free(source);
  const std::string cause = zip_error_code_zip(&error) == ZIP_ER_NOZIP
                                ? "it has no directory at its end, so it is cut short (truncated)"
                                : zip_error_strerror(&error);
  zip_error_fini(&error);
  throw Error("a damaged zip archive: " + cause);
}

uint64_t data_offset(zip_t* archive, uint64_t index, const WatchedBytes& file) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(
      zip_fopen_index(archive, index, ZIP_FL_COMPRESSED), zip_fclose);
  char first = 0;
  if (!member || zip_fread(member.get(), &first, 1) != 1) throw Error("its offset is out of range");
  return file.last_read;
}

Blob blob_of(const zip_stat_t& status, zip_t* archive, const WatchedBytes& file, const Blob& whole) {
  if (status.encryption_method != ZIP_EM_NONE) throw Error("it is encrypted");
  if (status.size == 0) return {whole.source};
  Blob blob = part_of(whole, data_offset(archive, status.index, file), status.comp_size);
  blob.check = Blob::kZipCrc;
  blob.checksum = status.crc;
  if (status.comp_method == ZIP_CM_STORE) return blob;
  if (status.comp_method != ZIP_CM_DEFLATE)
    throw Error(fmt::format("it is compressed by method {}, and only deflate is read", status.comp_method));
  if (status.size / kMaxInflation > status.comp_size) {
    throw Error(fmt::format("it claims to inflate from {} to {} bytes, past the limit of {} times",
                            status.comp_size, status.size, kMaxInflation));
  }
  blob.deflated_size = std::exchange(blob.size, status.size);
  return blob;
}

}  // namespace

ZipEntries read_zip(Listing& file) {
  WatchedBytes watched{file.bytes()};
  const Archive archive = open_archive(watched);
  const auto count = static_cast<uint64_t>(zip_get_num_entries(archive.get(), 0));
  if (count > kMaxTensors) throw_too_many();
  ZipEntries entries;
  for (uint64_t index = 0; index < count; ++index) {
    zip_stat_t status;
    if (zip_stat_index(archive.get(), index, ZIP_FL_ENC_RAW, &status) != 0 || status.name == nullptr)
      throw Error(fmt::format("a damaged zip archive: {}", zip_strerror(archive.get())));
    try {
      entries.push_back({status.name, blob_of(status, archive.get(), watched, file.blob_of(file.bytes()))});
    } catch (const Error& error) {
      throw Error(fmt::format("zip member {}: {}", excerpt(status.name), error.what()));
    }
    file.reserve(status.name, entries.back().blob);
  }
  return entries;
}

}  // namespace whynan::weights
