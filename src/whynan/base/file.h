#pragma once

#include <filesystem>
#include <string_view>
#include <system_error>

namespace whynan {

// A whole file, read-only. Throws Error if it cannot be read.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  // Lets the pages before `offset` leave this process's memory. They can still be read.
  void release_before(size_t offset) const;

 private:
  std::string_view bytes_;
};

// Modes for a new file, from which the umask is taken. Traces and dumps hold the user's data, so private is
// the default.
inline constexpr auto kPrivateFile = std::filesystem::perms{0600};
inline constexpr auto kOrdinaryFile = std::filesystem::perms{0666};

// Creates the file if need be. It holds no descriptor between calls, since the host may close or fork any.
std::error_code append_to_file(const std::filesystem::path& path, std::string_view bytes,
                               std::filesystem::perms mode = kPrivateFile);
std::error_code write_to_descriptor(int descriptor, std::string_view bytes);
// Like create_directory, with a mode. Returns false, with no error, if the path is taken.
bool claim_folder(const std::filesystem::path& path, std::error_code& error,
                  std::filesystem::perms mode = std::filesystem::perms::owner_all);
// Writes a file in `folder` and removes it. Permission bits do not show a full disk, and do not bind root.
std::error_code try_writing_in(const std::filesystem::path& folder);

// These throw WriteError.
[[noreturn]] void refuse_to_write(const std::filesystem::path& path, std::string_view cause);
void throw_if_unwritten(const std::filesystem::path& path, std::error_code error);
void make_folders(const std::filesystem::path& path);
// For a trace or a dump, and known to be writable. Only a new last folder gets `mode`: the others are the
// user's.
void make_private_folder(const std::filesystem::path& path,
                         std::filesystem::perms mode = std::filesystem::perms::owner_all);
void append_or_throw(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);
// Returns false, and writes nothing, if the path is taken.
bool write_new_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts,
                    std::filesystem::perms mode = kPrivateFile);

}  // namespace whynan
