#include <array>
#include <unordered_map>

#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using graph::Body;
using graph::Node;
using graph::Type;
using wire::number_of;
using wire::payload_of;

constexpr int32_t kUInt8 = 2;
constexpr int32_t kInt32 = 6;
constexpr int32_t kString = 8;
constexpr int32_t kBool = 9;
constexpr size_t kMaxCallDepth = 256;
// A function is typed again for each list of argument types, and those may double at each level of calls.
constexpr size_t kMaxRetyped = 1 << 22;

// A sequence, a map or an optional, with the type of its elements.
Type container_of(Type elements) { return {elements.code, elements.dtype, Type::kVariant}; }

// In a function that is called with both. Any number can be watched as a float, but nothing else can.
Type either(Type a, Type b) {
  if (a.kind != b.kind) return {};
  return info(b.dtype).kind == DTypeKind::kFloat ? b : a;
}

Type declared_type(std::string_view type) {
  if (const std::string_view tensor = payload_of(type, 1); !tensor.empty())
    return type_of(number_of(tensor, 1).value_or(0));
  if (type.empty()) return {};
  return container_of(type_of(number_of(payload_of(payload_of(payload_of(type, 4), 1), 1), 1).value_or(0)));
}

// How an op's outputs get their types, where that is not from its first input.
struct Rule {
  enum Way : uint8_t { kFirstInput, kFixed, kInput, kAttribute, kContainer, kElement };
  Way way = kFirstInput;
  int32_t number =
      0;  // the type, or the input; for kAttribute the type without one, or 0 for the first input's
  int first_slot = 0;  // earlier outputs are as the first input
  int end_slot = 1 << 30;
};

const std::unordered_map<std::string_view, Rule>& rules() {
  static const auto table = [] {
    std::unordered_map<std::string_view, Rule> all;
    const auto add = [&](Rule rule, std::initializer_list<std::string_view> ops) {
      for (const std::string_view op : ops) all[op] = rule;
    };
    add({Rule::kFixed, kBool}, {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf",
                                "OptionalHasElement", "RegexFullMatch"});
    add({Rule::kFixed, kBool, 1}, {"Dropout"});
    add({Rule::kFixed, kInt64},
        {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "SequenceLength"});
    add({Rule::kFixed, kInt64, 1}, {"TopK", "MaxPool", "Unique", "StringSplit"});
    add({Rule::kFixed, kInt32}, {"MatMulInteger", "ConvInteger", "Multinomial"});
    add({Rule::kFixed, kUInt8}, {"QuantizeLinear", "ImageDecoder"});
    add({Rule::kFixed, kUInt8, 0, 1}, {"DynamicQuantizeLinear"});
    add({Rule::kFixed, kFloat}, {"TfIdfVectorizer", "QEmbedLayerNormalization"});
    add({Rule::kInput, 1}, {"Where", "CastLike", "DequantizeLinear"});
    add({Rule::kInput, 2},
        {"OneHot", "EmbedLayerNormalization", "GatherBlockQuantized", "MatMulIntegerToFloat", "QAttention"});
    add({Rule::kAttribute, kFloat}, {"Cast", "Constant", "ConstantOfShape", "RandomNormal", "RandomUniform",
                                     "HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"});
    add({Rule::kAttribute, 0}, {"RandomNormalLike", "RandomUniformLike", "EyeLike", "Bernoulli"});
    add({Rule::kContainer},
        {"SequenceConstruct", "SplitToSequence", "SequenceEmpty", "SequenceMap", "Optional"});
    add({Rule::kElement}, {"SequenceAt", "ConcatFromSequence"});
    return all;
  }();
  return table;
}

std::optional<int64_t> type_in_attributes(const Node& node) {
  std::optional<int64_t> code;
  wire::for_each(node.bytes, kNodeAttributes, [&](std::string_view attribute) {
    const std::string_view name = payload_of(attribute, 1);
    if (name == "to" || name == "dtype" || name == "output_datatype")
      code = number_of(attribute, 3).value_or(0);
    if (name == "value") code = number_of(payload_of(attribute, 5), 2).value_or(0);
    if (name.starts_with("value_int")) code = kInt64;
    if (name.starts_with("value_string")) code = kString;
  });
  return code;
}

class Inference {
 public:
  explicit Inference(graph::Graph& graph) : graph_(graph), is_typed_(graph.bodies.size()) {}

  // Returns the types of the body's outputs.
  std::vector<Type> infer(int32_t index, const std::vector<Type>& arguments) {
    Body& body = graph_.bodies[index];
    Call call(index, {});
    for (const Type& type : arguments) call.second.emplace_back(type.code, type.kind);
    if (const auto known = calls_.find(call); known != calls_.end()) return known->second;
    if (scopes_.size() == kMaxCallDepth) throw Error("functions call each other too deeply");
    if (is_typed_[index]) retyped_ += 1 + arguments.size() + body.nodes.size() + body.results.size();
    if (retyped_ > kMaxRetyped) throw Error("functions call each other too often");
    scopes_.push_back({{}, body.role == Body::kFunction});
    scopes_.back().types.reserve(body.nodes.size());
    declare(body, arguments);
    for (Node& node : body.nodes) infer(node, is_typed_[index]);
    is_typed_[index] = true;
    std::vector<Type> results(body.results.size());
    for (size_t slot = 0; slot < results.size(); ++slot) results[slot] = find(body.results[slot].name);
    scopes_.pop_back();
    if (body.role == Body::kFunction) calls_[call] = results;
    return results;
  }

 private:
  using Call = std::pair<int32_t, std::vector<std::pair<int32_t, Type::Kind>>>;

  void declare(const Body& body, const std::vector<Type>& arguments) {
    auto& types = scopes_.back().types;
    const auto add_info = [&](std::string_view value) {
      if (const Type type = declared_type(payload_of(value, 2)); type.kind != Type::kUnknown)
        types[payload_of(value, 1)] = type;
    };
    const BodyFields fields = fields_of(body);
    size_t position = 0;
    wire::for_each(body.bytes, fields.inputs, [&](std::string_view input) {
      if (position < arguments.size()) types[name_of_value(body, input)] = arguments[position++];
    });
    wire::for_each(body.bytes, fields.value_infos, add_info);
    if (body.role == Body::kFunction) return;
    wire::for_each(body.bytes, fields.inputs, add_info);
    wire::for_each(body.bytes, fields.outputs, add_info);
    wire::for_each(body.bytes, kGraphInitializers, [&](std::string_view tensor) {
      types[payload_of(tensor, 8)] = type_of(number_of(tensor, 2).value_or(0));
    });
  }

  [[nodiscard]] Type find(std::string_view name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->types.find(name); found != scope->types.end()) return found->second;
      if (scope->is_closed) break;
    }
    return {};
  }

  [[nodiscard]] Type by_rule(const Node& node, int slot) const {
    const auto input = [&](size_t index) {
      return index < node.inputs.size() ? find(node.inputs[index].text) : Type{};
    };
    // ONNX Runtime's own ops keep to the habits of the standard ones; those of other domains may give
    // anything.
    const std::string_view domain = payload_of(node.bytes, 7);
    if (!domain.empty() && domain != "ai.onnx" && domain != "com.microsoft") return {};
    const auto found = rules().find(node.op);
    if (found == rules().end() || slot < found->second.first_slot) return input(0);
    const Rule& rule = found->second;
    // DynamicQuantizeLinear: its scale, and then its zero point.
    if (slot == rule.end_slot) return input(0);
    if (rule.way == Rule::kInput) return input(rule.number);
    if (rule.way == Rule::kContainer) return container_of(input(0));
    if (rule.way == Rule::kElement) return type_of(input(0).code);
    const int64_t code =
        rule.way == Rule::kAttribute ? type_in_attributes(node).value_or(rule.number) : rule.number;
    return code != 0 || rule.number != 0 ? type_of(code) : input(0);
  }

  void infer(Node& node, bool has_run_before) {
    std::vector<Type> arguments;
    std::vector<Type> inner;
    if (!node.runs.empty()) {
      for (const graph::Input& input : node.inputs) arguments.push_back(find(input.text));
      for (const int32_t body : node.runs) inner = infer(body, arguments);
      if (node.op == "Loop" && !inner.empty()) inner.erase(inner.begin());  // its condition
    }
    for (int slot = 0; slot < std::ssize(node.outputs); ++slot) {
      graph::Output& output = node.outputs[slot];
      const Type inferred =
          slot < std::ssize(inner) && node.op != "SequenceMap" ? inner[slot] : by_rule(node, slot);
      const Type type = scopes_.back().types.try_emplace(output.name, inferred).first->second;
      output.type = has_run_before ? either(output.type, type) : type;
    }
  }

  struct Scope {
    std::unordered_map<std::string_view, Type> types;
    bool is_closed;  // a function does not see its caller's values
  };

  graph::Graph& graph_;
  std::vector<bool> is_typed_;
  std::map<Call, std::vector<Type>> calls_;
  std::vector<Scope> scopes_;
  size_t retyped_ = 0;
};

}  // namespace

Type type_of(int64_t code) {
  using enum DType;
  constexpr std::array kDTypes = {kUnknown,       kFloat32,      DType::kUInt8, kInt8,           kUInt16,
                                  kInt16,         DType::kInt32, DType::kInt64, kUnknown,        DType::kBool,
                                  kFloat16,       kFloat64,      kUInt32,       kUInt64,         kComplex64,
                                  kComplex128,    kBFloat16,     kFloat8E4M3FN, kFloat8E4M3FNUZ, kFloat8E5M2,
                                  kFloat8E5M2FNUZ};
  const DType dtype = code >= 0 && code < std::ssize(kDTypes) ? kDTypes[code] : kUnknown;
  const Type::Kind kind = dtype != kUnknown ? Type::kNumber
                          : code == kString ? Type::kString
                          : code > 0        ? Type::kQuantised
                                            : Type::kUnknown;
  return {static_cast<int32_t>(code), dtype, kind};
}

DType dtype_of(int64_t code) { return type_of(code).dtype; }

void infer_types(graph::Graph& graph) { Inference(graph).infer(0, {}); }

}  // namespace whynan::onnx
