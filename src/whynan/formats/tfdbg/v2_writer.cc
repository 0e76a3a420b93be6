#include "whynan/formats/tfdbg/v2_writer.h"

#include <fmt/core.h>

#include <map>
#include <random>
#include <utility>

#include "whynan/base/file.h"
#include "whynan/base/framing.h"
#include "whynan/formats/tensorflow/event.h"

namespace whynan::tfdbg {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxBuffered = size_t{1} << 20U;

struct SharedWriters {
  std::mutex mutex;
  std::map<fs::path, std::shared_ptr<V2Writer>> by_root;
};

SharedWriters& shared_writers() {
  static SharedWriters writers;
  return writers;
}

fs::path key_of(const fs::path& root) { return (fs::absolute(root) / "").lexically_normal(); }

}  // namespace

V2Writer::V2Writer(const fs::path& root, std::string run_id, int64_t circular_buffer_size)
    : circular_buffer_size_(circular_buffer_size) {
  make_folders(root);
  if (run_id.empty()) run_id = fmt::format("{:08x}", std::random_device()());
  const Metadata metadata{.wall_time = tf::seconds_since_1970(), .run_id = std::move(run_id)};
  std::string first;
  append_frame(first, encode(metadata).bytes);
  auto second = static_cast<int64_t>(metadata.wall_time);
  do {
    prefix_ = fs::absolute(root) / fmt::format("tfdbg_events.{:010}.{}", second++, tf::host_name());
  } while (!write_new_file(prefix_ + std::string(kSuffixes[0]), {first}));
  for (const std::string_view suffix : kSuffixes) append_or_throw(prefix_ + std::string(suffix), {});
}

std::shared_ptr<V2Writer> V2Writer::shared(const fs::path& root, std::string run_id,
                                           int64_t circular_buffer_size) {
  SharedWriters& writers = shared_writers();
  const std::lock_guard lock(writers.mutex);
  const fs::path key = key_of(root);
  if (const auto found = writers.by_root.find(key); found != writers.by_root.end()) return found->second;
  auto writer = std::make_shared<V2Writer>(root, std::move(run_id), circular_buffer_size);
  return writers.by_root[key] = std::move(writer);
}

void V2Writer::close_shared(const fs::path& root) {
  SharedWriters& writers = shared_writers();
  const std::lock_guard lock(writers.mutex);
  std::exception_ptr failure;
  std::erase_if(writers.by_root, [&](const auto& entry) {
    if (!root.empty() && entry.first != key_of(root)) return false;
    try {
      entry.second->flush();
    } catch (const std::exception&) {
      failure = std::current_exception();  // the others still get their turn
    }
    return true;
  });
  if (failure) std::rethrow_exception(failure);
}

void V2Writer::add(EncodedRecord record) {
  const std::lock_guard lock(mutex_);
  const auto file = static_cast<size_t>(record.file);
  if (circular_buffer_size_ > 0 && record.file >= SetFile::kExecution) {
    if (std::ssize(rings_[file]) == circular_buffer_size_) rings_[file].pop_front();
    return rings_[file].push_back(std::move(record.bytes.append(record.borrowed_end)));
  }
  if (record.borrowed_end.size() > kMaxBuffered) {
    write_buffers();
    const auto [before, after] = frame_ends(record.bytes, record.borrowed_end);
    return append_or_throw(prefix_ + std::string(kSuffixes[file]),
                           {before, record.bytes, record.borrowed_end, after});
  }
  append_frame(buffers_[file], record.bytes.append(record.borrowed_end));
  if (buffers_[file].size() > kMaxBuffered) write_buffers();
}

void V2Writer::flush() {
  const std::lock_guard lock(mutex_);
  for (size_t file = 0; file < rings_.size(); ++file) {
    for (; !rings_[file].empty(); rings_[file].pop_front())
      append_frame(buffers_[file], rings_[file].front());
  }
  write_buffers();
}

// In the order of kSuffixes, so that a live reader never meets a record before those that it refers to.
void V2Writer::write_buffers() {
  for (size_t file = 0; file < buffers_.size(); ++file) {
    if (!buffers_[file].empty())
      append_or_throw(prefix_ + std::string(kSuffixes[file]), {std::exchange(buffers_[file], {})});
  }
}

}  // namespace whynan::tfdbg
