#pragma once

#include "whynan/formats/onnx/program.h"

// Models of a single node. Types are spelled as ONNX Runtime does: tensor(float), seq(tensor(int64)).
namespace whynan::onnx {

// Its inputs are the step's, followed by its captures; `types` has one for each, empty for an omitted one.
// Steps that differ only in their names give the same model, so that one session serves them all.
std::string one_node_model(const Program& program, const Step& step, std::span<const std::string> types);
// The names of that model's inputs, one for each of `types`.
std::vector<std::string> one_node_inputs(const Step& step);

// It has no input, and gives the tensor. `data` is the content of one that lies in another file.
std::string constant_model(const Stored& stored, std::string_view data);

std::string tensor_type_name(int32_t type);

}  // namespace whynan::onnx
