#pragma once

#include <unordered_map>

#include "whynan/record/tracked_storage.h"

namespace whynan {

// A dense tensor of a runtime whose tensors never change, as TensorFlow's, JAX's and ONNX Runtime's.
struct Value {
  TensorView view;
  // Where the runtime holds it, which `view` may be a copy of. With none, it is known by `storage` alone.
  const void* home = nullptr;
  bool is_literal = false;                  // a number in the program's text, as one float64
  std::shared_ptr<TrackedStorage> storage;  // null until it is first looked up

  [[nodiscard]] int64_t bytes() const { return element_count(view.shape) * info(view.dtype).size; }
  [[nodiscard]] bool has_origins() const { return storage && storage->has_origins(); }
};

// Knows such tensors by their memory, since these runtimes do not say when they free or pass on a buffer.
// An entry with origins counts only while the content is the same. Not thread-safe.
class ValueTable {
 public:
  // The storage of what was last kept at its home, if it is still there; or else one that is taken to be
  // finite.
  std::shared_ptr<TrackedStorage> find(const Value& value);
  // For a non-finite value that has no origins: the storage of the latest one with the same content, or null.
  std::shared_ptr<TrackedStorage> find_original(const Value& copy) const;
  // A storage with no past, for a value that an op is about to give.
  std::shared_ptr<TrackedStorage> fresh(const Value& value);
  // After its storage has gained or lost origins.
  void keep(const Value& value);

  [[nodiscard]] bool holds_origins() const { return !tainted_.empty(); }
  // What is known of finite values lapses, since their memory may have gone to others unseen.
  void age() { ++age_; }
  void clear();

 private:
  struct Key {
    const void* home;
    int64_t bytes;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return reinterpret_cast<size_t>(key.home) / 16 + key.bytes * 40503;
    }
  };
  struct Entry {
    std::shared_ptr<TrackedStorage> storage;
    uint64_t age = 0;      // for a tainted one, how many were kept before it
    uint64_t content = 0;  // of a tainted one
  };
  using Entries = std::unordered_map<Key, Entry, KeyHash>;

  Entry& clean_entry(const Value& value);

  Entries clean_;
  Entries tainted_;
  uint64_t age_ = 1;
  uint64_t tainted_count_ = 0;
};

}  // namespace whynan
