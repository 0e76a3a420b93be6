#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

// A pickle as inert data. A class or function is only its name, and a call only a note of what would be
// called with what: nothing is imported and nothing is run.
namespace whynan::weights::pickle {

struct Object;

struct Value {
  enum Kind : uint8_t { kNone, kInteger, kOtherScalar, kText, kBytes, kObject };

  Kind kind = kNone;
  uint32_t size = 0;  // of the text or bytes
  union {
    int64_t integer = 0;  // also a bool
    const char* characters;
    Object* pointer;
  };

  // These give nothing for a value of another kind.
  [[nodiscard]] std::string_view text() const {
    return kind == kText || kind == kBytes ? std::string_view(characters, size) : std::string_view();
  }
  [[nodiscard]] Object* object() const { return kind == kObject ? pointer : nullptr; }
  [[nodiscard]] std::span<const Value> items() const;
  Value operator[](size_t index) const { return index < items().size() ? items()[index] : Value(); }
  [[nodiscard]] Value callee() const;
  [[nodiscard]] Value arguments() const;
  [[nodiscard]] Value state() const;
  [[nodiscard]] std::string_view module() const;  // of a kGlobal
  [[nodiscard]] std::string_view name() const;
};

struct Object {
  enum Kind : uint8_t {
    kContainer,
    kGlobal,      // `callee` is its module, and `arguments` its name
    kCall,        // which may be filled afterwards, as a container is
    kPersistent,  // a reference to data outside the pickle, which `arguments` names
  };

  Kind kind = kContainer;
  bool is_mapping = false;  // then `items` are keys and values in turn
  bool is_being_visited = false;
  uint8_t visits = 0;
  Value callee;
  Value arguments;
  Value state;
  std::vector<Value> items;
};

// Points into the bytes that it was read from. Objects may hold each other in cycles.
struct Pickle {
  std::deque<Object> objects;
  Value root;
};

// Protocols 1 to 5. Throws Error.
Pickle read(std::string_view bytes);

}  // namespace whynan::weights::pickle
