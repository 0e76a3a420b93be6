#include "whynan/formats/onnx/neutral_ops.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include "whynan/base/words.h"

namespace whynan::onnx {
namespace {

using Table = std::map<std::string_view, std::string_view>;

// Those whose neutral name is not their own in lower case.
const Table kRenamed = {{"ArgMax", "argmax"},
                        {"ArgMin", "argmin"},
                        {"Attention", "scaled_dot_product_attention"},
                        {"AveragePool", "avg_pool"},
                        {"BatchNormalization", "batch_norm"},
                        {"CastLike", "cast"},
                        {"Clip", "clamp"},
                        {"Concat", "cat"},
                        {"Constant", "load"},
                        {"ConstantOfShape", "full"},
                        {"Conv", "convolution"},
                        {"ConvTranspose", "convolution"},
                        {"CumSum", "cumsum"},
                        {"Det", "linalg_det"},
                        {"Equal", "eq"},
                        {"Expand", "broadcast_to"},
                        {"FusedConv", "convolution"},
                        {"FusedGemm", "matmul"},
                        {"FusedMatMul", "matmul"},
                        {"Gemm", "matmul"},
                        {"GlobalAveragePool", "avg_pool"},
                        {"GlobalMaxPool", "max_pool"},
                        {"Greater", "gt"},
                        {"GreaterOrEqual", "ge"},
                        {"GroupNormalization", "group_norm"},
                        {"InstanceNormalization", "instance_norm"},
                        {"IsInf", "isinf"},
                        {"IsNaN", "isnan"},
                        {"LayerNormalization", "layer_norm"},
                        {"Less", "lt"},
                        {"LessOrEqual", "le"},
                        {"MatMul", "matmul"},
                        {"MatMulNBits", "matmul"},
                        {"Max", "maximum"},
                        {"Min", "minimum"},
                        {"Mod", "fmod"},
                        {"NegativeLogLikelihoodLoss", "nll_loss"},
                        {"PRelu", "prelu"},
                        {"ReduceL2", "norm"},
                        {"ReduceLogSumExp", "logsumexp"},
                        {"ReduceMax", "amax"},
                        {"ReduceMean", "mean"},
                        {"ReduceMin", "amin"},
                        {"ReduceProd", "prod"},
                        {"ReduceSum", "sum"},
                        {"RMSNormalization", "rms_norm"},
                        {"SimplifiedLayerNormalization", "rms_norm"},
                        {"SoftmaxCrossEntropyLoss", "cross_entropy"},
                        {"Sum", "add"},
                        {"TopK", "topk"},
                        {"Unsqueeze", "expand_dims"}};

// Ops that the op table lacks, by the one whose traits they share.
const std::map<std::string_view, std::vector<std::string_view>> kAlike = {
    {"argmax", {"hardmax", "linear_classifier", "non_max_suppression", "svm_classifier"}},
    {"cast", {"quantize_linear", "dynamic_quantize_linear"}},
    {"clone", {"identity", "trilu"}},
    {"gather",
     {"compress", "concat_from_sequence", "flatten", "gather_elements", "gather_nd", "optional",
      "optional_get_element", "sequence_at", "sequence_construct", "sequence_erase", "sequence_insert",
      "split_to_sequence", "zip_map"}},
    {"input", {"load"}},
    {"logdet", {"reduce_log_sum"}},
    {"multi_head_attention", {"group_query_attention"}},
    {"sum", {"norm", "reduce_l1", "reduce_sum_square", "scatter_elements"}}};

constexpr std::string_view kElementwise =
    " asinh atan ceil celu cos dropout elu erf floor gelu hard_sigmoid hard_swish mish prelu round selu sign "
    "sin "
    "softsign tan tanh thresholded_relu ";

}  // namespace

NeutralOp neutral_op(std::string_view op_type) {
  const auto renamed = kRenamed.find(op_type);
  NeutralOp op{renamed != kRenamed.end() ? std::string(renamed->second) : snake_case(op_type)};
  op.is_elementwise = kElementwise.find(" " + op.name + " ") != std::string_view::npos;
  for (const auto& [like, names] : kAlike) {
    if (std::find(names.begin(), names.end(), op.name) != names.end()) op.like = like;
  }
  return op;
}

}  // namespace whynan::onnx
