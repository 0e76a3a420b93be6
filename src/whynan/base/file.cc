#include "whynan/base/file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "whynan/base/error.h"

namespace whynan {
namespace {

std::error_code last_error() { return {errno, std::generic_category()}; }

std::error_code map_descriptor(int descriptor, std::string_view& bytes) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) return last_error();
  if (!S_ISREG(status.st_mode)) return std::make_error_code(std::errc::invalid_argument);
  if (status.st_size == 0) return {};
  const auto size = static_cast<size_t>(status.st_size);
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return last_error();
  bytes = {static_cast<const char*>(start), size};
  return {};
}

std::error_code write_parts(const std::filesystem::path& path, int flags,
                            std::initializer_list<std::string_view> parts) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
  if (descriptor < 0) return last_error();
  std::error_code error;
  for (std::string_view bytes : parts) {
    while (!bytes.empty() && !error) {
      const ssize_t written = write(descriptor, bytes.data(), bytes.size());
      if (written >= 0) {
        bytes.remove_prefix(static_cast<size_t>(written));
      } else if (errno != EINTR) {
        error = last_error();
      }
    }
  }
  if (close(descriptor) != 0 && !error) error = last_error();
  return error;
}

void throw_if_failed(const std::filesystem::path& path, std::error_code error) {
  if (error) throw WriteError(fmt::format("{}: cannot be written: {}", path.string(), error.message()));
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const std::error_code error = descriptor < 0 ? last_error() : map_descriptor(descriptor, bytes_);
  if (descriptor >= 0) close(descriptor);
  if (error) throw Error(fmt::format("{}: cannot be read: {}", path.string(), error.message()));
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_before(size_t offset) const {
  const auto page = static_cast<size_t>(getpagesize());
  madvise(const_cast<char*>(bytes_.data()), offset / page * page, MADV_DONTNEED);
}

std::error_code append_to_file(const std::filesystem::path& path, std::string_view bytes) {
  return write_parts(path, O_APPEND, {bytes});
}

void make_folders(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  throw_if_failed(path, error);
}

void append_or_throw(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  throw_if_failed(path, write_parts(path, O_APPEND, parts));
}

bool write_new_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  const std::error_code error = write_parts(path, O_EXCL, parts);
  if (error == std::errc::file_exists) return false;
  throw_if_failed(path, error);
  return true;
}

}  // namespace whynan
