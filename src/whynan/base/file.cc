#include "whynan/base/file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "whynan/base/error.h"
#include "whynan/base/paths.h"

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

std::error_code write_parts(const std::filesystem::path& path, int flags, std::filesystem::perms mode,
                            std::initializer_list<std::string_view> parts) {
  const int descriptor =
      open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, static_cast<mode_t>(mode));
  if (descriptor < 0) return last_error();
  std::error_code error;
  for (const std::string_view bytes : parts) {
    if (!error) error = write_to_descriptor(descriptor, bytes);
  }
  if (close(descriptor) != 0 && !error) error = last_error();
  return error;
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

std::error_code append_to_file(const std::filesystem::path& path, std::string_view bytes,
                               std::filesystem::perms mode) {
  return write_parts(path, O_APPEND, mode, {bytes});
}

std::error_code write_to_descriptor(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (errno != EINTR) {
      return last_error();
    }
  }
  return {};
}

bool claim_folder(const std::filesystem::path& path, std::error_code& error, std::filesystem::perms mode) {
  const bool is_made = mkdir(path.c_str(), static_cast<mode_t>(mode)) == 0;
  error = is_made || errno == EEXIST ? std::error_code() : last_error();
  return is_made;
}

std::error_code try_writing_in(const std::filesystem::path& folder) {
  std::string name = folder / ".whynan-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return last_error();
  unlink(name.c_str());
  const std::error_code error = write_to_descriptor(descriptor, "\n");
  close(descriptor);
  return error;
}

void refuse_to_write(const std::filesystem::path& path, std::string_view cause) {
  throw WriteError(fmt::format("{}: cannot be written: {}", path.string(), cause));
}

void throw_if_unwritten(const std::filesystem::path& path, std::error_code error) {
  if (error) refuse_to_write(path, error.message());
}

void make_folders(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  throw_if_unwritten(path, error);
}

void make_private_folder(const std::filesystem::path& path, std::filesystem::perms mode) {
  const std::filesystem::path folder = without_final_slash(path);
  std::error_code error;
  if (folder.has_parent_path()) std::filesystem::create_directories(folder.parent_path(), error);
  if (!error) claim_folder(folder, error, mode);
  throw_if_unwritten(path, error ? error : try_writing_in(folder));
}

void append_or_throw(const std::filesystem::path& path, std::initializer_list<std::string_view> parts) {
  throw_if_unwritten(path, write_parts(path, O_APPEND, kPrivateFile, parts));
}

bool write_new_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts,
                    std::filesystem::perms mode) {
  const std::error_code error = write_parts(path, O_EXCL, mode, parts);
  if (error == std::errc::file_exists) return false;
  throw_if_unwritten(path, error);
  return true;
}

}  // namespace whynan
