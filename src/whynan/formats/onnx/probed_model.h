#pragma once

#include "whynan/base/pieces.h"
#include "whynan/formats/onnx/survey.h"

// The copy of a model that the runtime loads in its place. Both functions throw Error.
namespace whynan::onnx {

// The names of the outputs that the main graph has got, after its own.
struct AddedOutputs {
  std::vector<std::string> names;
  std::vector<std::string> sized;  // the measures among them that have to be within the limit
  bool has_every_measure = false;
};

// `outputs` are values of the main graph, and `measures` point into `model`.
AddedOutputs write_probed_model(std::string_view model, std::span<const std::string> outputs,
                                std::span<const Measure> measures,
                                const std::function<void(const Pieces&)>& write);

// The model, with these locations of its external data replaced. It must have been read before.
std::string relocated(std::string_view model,
                      const std::map<std::string, std::string, std::less<>>& locations);

}  // namespace whynan::onnx
