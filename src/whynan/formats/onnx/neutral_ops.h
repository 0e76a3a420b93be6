#pragma once

#include <string>
#include <string_view>

namespace whynan::onnx {

// The arguments of Recorder::define_op.
struct NeutralOp {
  std::string name;
  bool is_elementwise = false;
  std::string like;
};

NeutralOp neutral_op(std::string_view op_type);

}  // namespace whynan::onnx
