#pragma once

#include <unordered_map>

#include "whynan/formats/tfdbg/v2_reader.h"
#include "whynan/libraries/libraries.h"
#include "whynan/trace/records.h"

// What TensorFlow's stacks and names say about an op.
namespace whynan::tfdbg {

using FrameList = std::vector<uint32_t>;  // indices of a set's stack frames, outermost first

class Frames {
 public:
  Frames() = default;  // a v1 dump has none
  explicit Frames(const V2Reader& reader);

  // Leaves out ids that the set does not define.
  FrameList find(const std::vector<std::string_view>& ids);
  [[nodiscard]] Stack stack(const FrameList& frames) const;
  // False if it is empty, or the set has lost its source files.
  [[nodiscard]] bool names_files(const FrameList& frames) const;
  [[nodiscard]] bool runs_through(LibraryRole role, const FrameList& frames) const;
  // Whether a frame from before `time` belongs to no record that `find` has seen, which was then dropped.
  [[nodiscard]] bool has_orphan_before(double time) const;

 private:
  [[nodiscard]] bool has_file(uint32_t frame) const;

  const V2Reader* reader_ = nullptr;
  std::unordered_map<std::string_view, uint32_t> by_id_;
  std::vector<bool> found_;
};

// For a node with no stack. `adds_or_fills`: it is an op that TensorFlow puts between derivatives.
bool is_gradient_name(std::string_view node, bool adds_or_fills);
// "a/b" for "gradients/a/b_grad/mul"; empty if the name does not say.
std::string_view differentiated_node(std::string_view node);
// "Sqrt" for a stack that runs through _SqrtGrad; empty if it does not say.
std::string differentiated_type(const Stack& stack);

}  // namespace whynan::tfdbg
