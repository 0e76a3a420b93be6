#pragma once

#include "whynan/formats/onnx/bounds.h"

namespace whynan::onnx {

// A value that added nodes reduce to one number, the root of its sum of squares.
struct Measure {
  std::string_view use;   // its name where a node takes it, whose place in the model says which body it is in
  bool is_sized = false;  // it has to be within the limit, and not only finite
  bool is_float32 = false;
};

// What has to be checked in each run of a model, so that no harm goes unseen behind finite outputs.
struct Survey {
  // Values of the main graph that pick an index or divide, or whose type is unknown. They become outputs.
  std::vector<std::string_view> outputs;
  std::vector<std::string_view> sized_outputs;  // those among them that have to be within the limit
  std::vector<Measure> measures;
  std::vector<std::string_view> feeds;  // they have to be finite and within the limit
  double limit = 0;
  bool rests_on_weights = false;  // as they are stored, so a feed that replaces one voids the checks
  bool lacks_probes = false;      // some value needs one and can have none
  bool squares_float16 = false;   // in a norm that is written out, which a probe would keep from being fused
  bool has_float16 = false;
  bool is_random = false;
  int64_t nodes = 0;
};

Survey survey(const Program& program, const ReadStored& read);

// How many first inputs the node adds up and divides by their own size. 0 if it is no such norm.
size_t normalised_inputs(const Step& step);

// Whether it may overflow or skip NaN in a way that no replay shows: a custom op, or a norm of another kind.
bool is_opaque(const Step& step);

}  // namespace whynan::onnx
