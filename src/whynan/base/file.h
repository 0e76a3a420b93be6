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

 private:
  std::string_view bytes_;
};

// Creates the file if need be. It holds no descriptor between calls, since the host may close or fork any.
std::error_code append_to_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace whynan
