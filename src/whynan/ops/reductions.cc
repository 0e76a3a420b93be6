// Sums, products, norms and statistics, on one rank or across ranks.

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules reductions() {
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names =
           "sum nansum cumsum trace bincount l2_loss reduce_l1 reduce_sum_square bias_add_grad segment_sum "
           "unsorted_segment_sum sparse_sum sparse_csr_sum coalesce",
       .traits = {kArithmetic},
       .jax = "reduce_sum",
       .onnx = "ReduceSum"},
      {.names = "scatter_add scatter-sub index_add scatter_nd scatter_elements tensor_scatter_add col2im "
                "unsafe_masked_index_put_accumulate",
       .traits = {kArithmetic},
       .jax = "scatter-add"},
      {.names = "mean",
       .traits = {kArithmetic},
       .onnx = "ReduceMean",
       .nan = {"empty-reduction", "{op} has no element to work on",
               "skip the empty case, or sum and divide by a count that is at least 1"}},
      {.names = "prod cumprod sparse_csr_prod",
       .traits = {kArithmetic | kUnderflows},
       .jax = "reduce_prod",
       .onnx = "ReduceProd"},
      {.names = "scatter_reduce index_reduce segment_reduce renorm embedding_renorm powsum linalg__powsum"},
      {.names = "amax aminmax cummax cummin cummax_helper cummin_helper nanmedian segment_max "
                "unsorted_segment_max scatter-max scatter-min",
       .traits = {kMoves},
       .tensorflow = "max",
       .jax = "reduce_max",
       .onnx = "ReduceMax"},
      {.names = "amin", .traits = {kMoves}, .tensorflow = "min", .jax = "reduce_min", .onnx = "ReduceMin"},
      {.names = "var std var_mean std_mean",
       .nan = {"empty-reduction", "{op} needs more elements than it has{share}, so it is 0/0",
               "skip the case of one element or none, or use correction=0"},
       .slope = kSlopeOfNorm},

      {.names = "linalg_vector_norm",
       .traits = {kMeasures | kNeverMasks},
       .torch = "foreach_norm",
       .slope = kSlopeOfNorm},
      {.names = "norm",
       .traits = {kArithmetic | kMeasures | kNeverMasks},
       .onnx = "ReduceL2",
       .slope = kSlopeOfNorm},
      {.names = "cdist cdist_forward pdist_forward euclidean_dist dist",
       .traits = {kNeverMasks},
       .slope = kSlopeOfNorm},

      {.names = "logsumexp logcumsumexp logaddexp logaddexp2",
       .onnx = "ReduceLogSumExp",
       .slope = {"singular-gradient",
                 "every term of the sum is -inf{share}, where the derivative of {op} is 0/0",
                 "mask with a large negative number, such as -1e9, in place of -inf"}},
      {.names = "reduce_log_sum", .traits = {kHasPoles}},
      {.names = "fft_c2c fft_c2r fft_r2c", .traits = {kArithmetic}},

      {.names = "all_reduce reduce_scatter reduce_to_rank", .traits = {kExchanges | kArithmetic}},
      {.names = "all_gather all_to_all gather_to_rank scatter_from_rank broadcast_from_rank send recv",
       .traits = {kExchanges}},
  });
  return kRules;
}

}  // namespace whynan::op_family
