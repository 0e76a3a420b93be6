#include "whynan/formats/onnx/one_node.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "whynan/formats/onnx/schema.h"

namespace whynan::onnx {
namespace {

using wire::put;
using wire::Writer;

constexpr uint32_t kIrVersion = 1;
constexpr uint32_t kModelOpsets = 8;
constexpr uint32_t kFunctionOpsets = 9;

// By TensorProto.DataType.
constexpr auto kElementNames = std::to_array<std::string_view>(
    {"undefined",      "float",    "uint8",        "int8",           "uint16",
     "int16",          "int32",    "int64",        "string",         "bool",
     "float16",        "double",   "uint32",       "uint64",         "complex64",
     "complex128",     "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
     "float8e5m2fnuz", "uint4",    "int4",         "float4e2m1",     "float8e8m0",
     "uint2",          "int2"});

int32_t element_code(std::string_view name) {
  const auto* found = std::find(kElementNames.begin(), kElementNames.end(), name);
  if (found == kElementNames.end()) throw Error(fmt::format("unknown element type {}", name));
  return static_cast<int32_t>(found - kElementNames.begin());
}

// A TypeProto with no shape, so that it fits every call.
std::string encode_type(std::string_view name) {
  const size_t open = name.find('(');
  const bool is_bare = open == std::string_view::npos;
  const std::string_view kind = is_bare ? "tensor" : name.substr(0, open);
  const std::string_view inner = is_bare ? name : name.substr(open + 1, name.size() - open - 2);
  std::string type;
  Writer out(type);
  if (kind == "tensor") {
    Writer(out, 1).add_enum(1, element_code(inner));
  } else if (kind == "seq" || kind == "optional") {
    Writer(out, kind == "seq" ? 4 : 9).add_message(1, encode_type(inner));
  } else if (const size_t comma = inner.find(','); kind == "map" && comma != std::string_view::npos) {
    Writer map(out, 5);
    map.add_enum(1, element_code(inner.substr(0, comma)));
    map.add_message(2, encode_type(inner.substr(comma + 1)));
  } else {
    throw Error(fmt::format("unknown type {}", name));
  }
  return type;
}

std::string output_name(const Step& step, size_t index) {
  return step.outputs[index].empty() ? "" : fmt::format("_whynan_out{}", index);
}

std::string encode_node(const Step& step, std::span<const std::string> names,
                        std::span<const std::string> types) {
  std::string node;
  Writer out(node);
  for (size_t index = 0; index < step.inputs.size(); ++index)
    out.add_string(1, types[index].empty() ? "" : names[index]);
  for (size_t index = 0; index < step.outputs.size(); ++index) out.add_string(2, output_name(step, index));
  put(out, 4, step.op_type);
  put(out, 7, step.domain);
  for (const auto& [name, attribute] : step.attributes) {
    // The last name counts, which is how a caller's attribute gets the one that it has here.
    std::string renamed(attribute);
    Writer(renamed).add_string(1, name.data(), name.size());
    out.add_message(kNodeAttributes, renamed);
  }
  return node;
}

void add_opsets(Writer& out, const Program& program, const Step& step) {
  std::map<std::string_view, std::string_view> imports;
  const auto note = [&](std::string_view import) { imports[wire::payload_of(import, 1)] = import; };
  wire::for_each(program.model, kModelOpsets, note);
  wire::for_each(step.function, kFunctionOpsets, note);
  for (const auto& [domain, import] : imports) put(out, kModelOpsets, import);
}

}  // namespace

std::vector<std::string> one_node_inputs(const Step& step) {
  std::vector<std::string> names;
  for (size_t index = 0; index < step.inputs.size(); ++index)
    names.push_back(fmt::format("_whynan_in{}", index));
  names.insert(names.end(), step.captures.begin(), step.captures.end());
  return names;
}

std::string one_node_model(const Program& program, const Step& step, std::span<const std::string> types) {
  const std::vector<std::string> names = one_node_inputs(step);
  if (types.size() != names.size()) throw Error("a node needs one type for each input");
  std::string model;
  Writer out(model);
  out.add_int64(kIrVersion, wire::number_of(program.model, kIrVersion).value_or(0));
  add_opsets(out, program, step);
  if (!step.bodies.empty()) {
    wire::for_each(program.model, kModelFunctions,
                   [&](std::string_view function) { put(out, kModelFunctions, function); });
  }
  wire::put_message(out, kModelGraph, [&](Writer& graph) {
    graph.add_message(1, encode_node(step, names, types));
    put(graph, 2, "node");
    for (size_t index = 0; index < names.size(); ++index) {
      if (types[index].empty()) continue;
      Writer input(graph, 11);
      put(input, 1, names[index]);
      input.add_message(2, encode_type(types[index]));
    }
    for (size_t index = 0; index < step.outputs.size(); ++index) {
      if (!step.outputs[index].empty()) Writer(graph, 12).add_string(1, output_name(step, index));
    }
  });
  return model;
}

std::string constant_model(const Stored& stored, std::string_view data) {
  constexpr int64_t kVersion = 8;
  constexpr int64_t kOpset = 17;
  std::string tensor;
  wire::for_each_field(stored.tensor, [&](const wire::Field& field) {
    if (field.label != wire::bytes(13) && field.label != wire::varint(14)) tensor += field.whole;
  });
  Writer fields(tensor);
  put(fields, 8, "value");
  put(fields, 9, data);
  std::string model;
  Writer out(model);
  out.add_int64(kIrVersion, kVersion);
  Writer(out, kModelOpsets).add_int64(2, kOpset);
  wire::put_message(out, kModelGraph, [&](Writer& graph) {
    put(graph, 2, "constant");
    graph.add_message(kGraphInitializers, tensor);
    Writer(graph, 12).add_string(1, "value");
  });
  return model;
}

std::string tensor_type_name(int32_t type) {
  return fmt::format("tensor({})", kElementNames[type > 0 && type < std::ssize(kElementNames) ? type : 0]);
}

}  // namespace whynan::onnx
