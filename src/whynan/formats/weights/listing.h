#pragma once

#include <map>

#include "whynan/formats/weights/array.h"

namespace whynan::weights {

// What a parser finds in one file. An Error that leaves the parser discards it all.
class Listing {
 public:
  explicit Listing(SourcePtr source) : source_(std::move(source)), file_(*source_) {}

  [[nodiscard]] const SourcePtr& source() const { return source_; }
  [[nodiscard]] const std::filesystem::path& path() const { return source_->path; }
  [[nodiscard]] std::string_view bytes() const { return file_.bytes(); }
  // Where a part of bytes() lies.
  [[nodiscard]] Blob blob_of(std::string_view part) const;

  // Throws Error if the array does not fit its blob. An empty key stands for the file's only array.
  StoredTensor& add(std::string_view key, Array array);
  StoredTensor& add(StoredTensor tensor);
  // Runs `work`, and puts the key before an Error from it.
  template <class Work>
  void naming(std::string_view key, Work work) const;

  // These leave the file's other tensors readable.
  void fail(std::string_view key, std::string_view cause) { failures_.add(key, cause); }
  void fail_type(std::string_view key, std::string_view type);
  void skip(std::string_view key, std::string_view cause) { skips_.add(key, cause); }

  // Notes that `blob` is one tensor's alone, which finish() checks.
  void reserve(std::string_view key, const Blob& blob);
  // Another file that holds this one's values, and its size; or nothing, with a failure, if it is missing.
  std::optional<Blob> data_file(const std::filesystem::path& path);
  [[nodiscard]] const auto& data_files() const { return data_files_; }

  void finish(Checkpoint& checkpoint);

 private:
  // One line for a file, however many of its tensors share the trouble.
  struct Notes {
    std::string first;
    int64_t count = 0;
    void add(std::string_view key, std::string_view cause);
    void append_to(std::vector<std::string>& lines, const std::filesystem::path& path) const;
  };
  struct Reserved {
    const Source* source;
    uint64_t begin, end;
    std::string key;
  };

  void check_overlaps();

  SourcePtr source_;
  OpenSource file_;
  std::vector<StoredTensor> tensors_;
  size_t key_bytes_ = 0;
  Notes failures_;
  Notes skips_;
  std::vector<Reserved> reserved_;
  std::map<std::filesystem::path, std::optional<Blob>> data_files_;
};

inline constexpr size_t kMaxTensors = 500'000;
inline constexpr size_t kMaxKeyBytes = size_t{64} << 20U;  // of all in a file together
[[noreturn]] void throw_too_many();

// Text from a file, short enough for a message.
std::string excerpt(std::string_view text);
// "tensor KEY: CAUSE", or the cause alone if there is no key.
std::string about(std::string_view key, std::string_view cause);

// The `size` bytes at `offset` in `whole`. Throws Error if they reach past its end.
Blob part_of(const Blob& whole, uint64_t offset, uint64_t size);

// The file that `name`, written inside `referrer`, stands for. Throws Error if the name, or a linked folder
// on its way, leads out of the referrer's folder.
std::filesystem::path path_beside(const std::filesystem::path& referrer, std::string_view name);

template <class Work>
void Listing::naming(std::string_view key, Work work) const try {
  work();
} catch (const Error& error) {
  throw Error(about(key, error.what()));
}

}  // namespace whynan::weights
