#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "whynan/tensor/dtype.h"

// A model's nodes, whatever file they are from. Text points into that file, or into the Graph. A node keeps
// its bytes, and an edit is a patch to them, so that what whynan does not know survives.
namespace whynan::graph {

// In the name of all that `instrument` adds, which is how `strip` knows it.
inline constexpr std::string_view kMark = "/_whynan/";
inline bool is_marked(std::string_view name) { return name.find(kMark) != std::string_view::npos; }

// Before a node's name, in the attribute `_class` of one that must be on the same device.
inline constexpr std::string_view kColocation = "loc:@";

struct Type {
  enum Kind : uint8_t { kUnknown, kNumber, kQuantised, kString, kResource, kVariant };

  int32_t code = 0;  // the format's own number; for a reference, that of what it refers to
  DType dtype = DType::kUnknown;
  Kind kind = kUnknown;
  bool is_reference = false;

  [[nodiscard]] bool is_handle() const { return kind == kResource || kind == kVariant; }
  // As TensorFlow spells it: float32, string, int32_ref.
  [[nodiscard]] std::string name() const;
};

inline constexpr int32_t kNoNode = -1;

struct Input {
  std::string_view text;   // as the file spells it
  int32_t node = kNoNode;  // none for an argument of the body, or for an added input
  int32_t slot = 0;

  [[nodiscard]] bool is_control() const { return text.starts_with('^'); }
};

struct Output {
  Type type;
  std::string_view name;  // the value's in ONNX; in a TensorFlow function, what follows the node's name
};

struct Attribute {
  struct Removed {};
  using Value = std::variant<Removed, std::string_view, float, int64_t, bool, Type,
                             std::span<const std::string_view>, std::span<const Type>>;

  std::string_view name;
  Value value;
};

struct Node {
  enum Kept : uint8_t { kAllAttributes, kInternalAttributes, kTypeAttribute };

  std::string_view name;
  std::string_view op;
  std::string_view device;
  std::vector<Input> inputs;  // control inputs come last
  std::vector<Output> outputs;
  std::vector<Attribute> patches;
  std::vector<int32_t> runs;  // bodies: the functions that it calls, or its subgraphs
  std::string_view bytes;     // empty for an added node
  Kept kept = kAllAttributes;
  bool is_edited = false;
  bool is_removed = false;
  bool is_known = false;  // its op is, and so its outputs
  bool is_stateful = true;
  bool is_fetched = false;     // a signature, a collection, a colocation or a function names it
  bool is_in_context = false;  // a saved v1 loop or cond lists it
};

// A main graph, a function or a subgraph.
struct Body {
  enum Role : uint8_t { kMain, kFunction, kBranch, kLoop, kOther };

  struct Result {
    std::string_view name;
    Input source;
    bool is_edited = false;
  };

  std::string_view name;
  Role role = kMain;
  std::vector<Node> nodes;  // those of the file in their order, and then the added ones
  std::vector<Result> results;
  std::string_view bytes;
  std::string_view unwatchable;  // why it can take no debug nodes, if so
  int64_t opset = 0;             // ONNX's
  std::string added_fields;      // encoded already
};

class Graph {
 public:
  // The parts as one text that lasts as long as the graph.
  std::string_view keep(std::initializer_list<std::string_view> parts);
  template <class T>
  std::span<const T> keep_list(const std::vector<T>& items) {
    T* kept = static_cast<T*>(arena_->allocate(items.size() * sizeof(T), alignof(T)));
    return {kept, std::uninitialized_copy(items.begin(), items.end(), kept)};
  }

  std::vector<Body> bodies;
  // From the node's bytes.
  std::optional<int64_t> (*integer_attribute)(const Node& node, std::string_view name) = nullptr;

 private:
  std::unique_ptr<std::pmr::monotonic_buffer_resource> arena_ =
      std::make_unique<std::pmr::monotonic_buffer_resource>();
};

// Who reads each node of a body, by data or by control.
class Consumers {
 public:
  struct Use {
    int32_t node;
    int32_t input;
  };

  explicit Consumers(const Body& body);
  [[nodiscard]] std::span<const Use> of(size_t node) const {
    return std::span(uses_).subspan(starts_[node], starts_[node + 1] - starts_[node]);
  }

 private:
  std::vector<size_t> starts_;
  std::vector<Use> uses_;
};

// "node", or "function/node".
std::string full_name(const Body& body, std::string_view node);

}  // namespace whynan::graph
