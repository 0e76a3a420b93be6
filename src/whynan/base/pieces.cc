#include "whynan/base/pieces.h"

#include <functional>

namespace whynan {
namespace {

constexpr size_t kLeastBorrowed = 256;
constexpr size_t kWriteBytes = size_t{1} << 20U;

}  // namespace

void Pieces::borrow(std::string_view bytes) {
  if (bytes.size() < kLeastBorrowed) return copy(bytes);
  borrowed_.push_back({copied_.size(), bytes});
  borrowed_size_ += bytes.size();
}

void Pieces::append(const Pieces& more) {
  for (const Borrowed& run : more.borrowed_) borrowed_.push_back({copied_.size() + run.after, run.bytes});
  borrowed_size_ += more.borrowed_size_;
  copied_ += more.copied_;
}

void Pieces::clear() {
  copied_.clear();
  borrowed_.clear();
  borrowed_size_ = 0;
}

std::string Pieces::joined() const {
  std::string all;
  all.reserve(size());
  size_t done = 0;
  for (const Borrowed& run : borrowed_) {
    all.append(copied_, done, run.after - done).append(run.bytes);
    done = run.after;
  }
  return all.append(copied_, done);
}

void Pieces::append_to(const std::filesystem::path& path, const MappedFile& source) const {
  const std::string_view mapped = source.bytes();
  std::string short_runs;
  const auto write = [&](std::string_view bytes) {
    for (; short_runs.size() + bytes.size() >= kWriteBytes; short_runs.clear()) {
      const std::string_view part = bytes.substr(0, kWriteBytes);
      append_or_throw(path, {short_runs, part});
      bytes.remove_prefix(part.size());
      if (std::less_equal()(mapped.data(), part.data()) &&
          std::less()(part.data(), mapped.data() + mapped.size()))
        source.release_before(static_cast<size_t>(part.data() - mapped.data()));
    }
    short_runs += bytes;
  };
  size_t done = 0;
  for (const Borrowed& run : borrowed_) {
    write(std::string_view(copied_).substr(done, run.after - done));
    write(run.bytes);
    done = run.after;
  }
  write(std::string_view(copied_).substr(done));
  append_or_throw(path, {short_runs});
}

}  // namespace whynan
