#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "whynan/base/file.h"

namespace whynan {

// Bytes on their way to a file. Long runs, such as weights, are pointed to and not copied.
class Pieces {
 public:
  [[nodiscard]] size_t size() const { return copied_.size() + borrowed_size_; }

  void copy(std::string_view bytes) { copied_ += bytes; }
  // `bytes` must outlive this.
  void borrow(std::string_view bytes);
  void append(const Pieces& more);
  void clear();
  void reserve(size_t copied_bytes) { copied_.reserve(copied_.size() + copied_bytes); }

  [[nodiscard]] std::string joined() const;
  // Pages of `source` leave memory again once they are written. Throws WriteError.
  void append_to(const std::filesystem::path& path, const MappedFile& source) const;

 private:
  struct Borrowed {
    size_t after;  // so many copied bytes
    std::string_view bytes;
  };

  std::string copied_;
  std::vector<Borrowed> borrowed_;
  size_t borrowed_size_ = 0;
};

}  // namespace whynan
