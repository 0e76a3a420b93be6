#pragma once

#include <map>
#include <mutex>

#include "whynan/lineage/op_call.h"

namespace whynan {

struct FileEntry {
  std::string file;
  std::string key;
};

// Which entry of which weight file a tensor was read from. Thread-safe.
class LoadedTensors {
 public:
  static LoadedTensors& instance();

  // For a tensor that a loader has just returned. Gives the births in it so far, which now have the names.
  std::vector<Birth> add(const Operand& tensor, const FileEntry& entry);
  // For a loader that reads one entry at a time and hands it to the runtime. Null once it has finished.
  static void set_entry_being_read(std::optional<FileEntry> entry, Shape shape);
  // `birth` is that of a value from outside, in `operand`.
  void name(const Operand& operand, LiveBirth& birth) const;

 private:
  struct Known {
    int64_t offset = 0;
    int64_t bytes = 0;
    const void* data = nullptr;
    FileEntry entry;
  };

  mutable std::mutex mutex_;
  std::multimap<const Storage*, Known> known_;
};

}  // namespace whynan
