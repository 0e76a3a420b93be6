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

// Creates the file if need be. It holds no descriptor between calls, since the host may close or fork any.
std::error_code append_to_file(const std::filesystem::path& path, std::string_view bytes);

// These throw WriteError.
void make_folders(const std::filesystem::path& path);
void append_or_throw(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);
// Returns false, and writes nothing, if the path is taken.
bool write_new_file(const std::filesystem::path& path, std::initializer_list<std::string_view> parts);

}  // namespace whynan
