#include "whynan/lineage/op_table.h"

#include <array>
#include <cmath>
#include <string>

namespace whynan {
namespace {

using namespace op_flag;

struct Family {
  uint32_t flags;
  std::string_view names;  // separated by spaces; an op may be in several families
  int divisor = -1;
};

constexpr std::array kElementwiseFamilies = {
    Family{kElementwise | kArithmetic, "add sub mul neg abs square addcmul lerp hypot ldexp sinh cosh"},
    Family{kElementwise | kArithmetic | kExponential | kUnderflows, "exp exp2 expm1"},
    Family{kElementwise | kHasPoles,
           "log log2 log10 log1p logit sqrt acos asin acosh atanh erfinv xlogy special_xlog1py special_ndtri "
           "special_entr digamma"},
    Family{kElementwise | kDivides, "reciprocal rsqrt pow", 0},
    Family{kElementwise | kDivides, "div div_no_nan floor_divide remainder fmod", 1},
    Family{kElementwise | kDivides, "addcdiv", 2},
    Family{kElementwise | kUnderflows, "sigmoid softplus erfc"},
    Family{kElementwise | kMoves | kClamps, "clamp clamp_min clamp_max hardtanh maximum minimum"},
    Family{kElementwise | kMoves | kSelects, "where masked_fill"},
    Family{kElementwise | kMoves | kReplaces, "nan_to_num"},
    Family{kElementwise | kCompares, "eq ne lt le gt ge"},
    Family{kElementwise | kTests, "isnan isinf isfinite isposinf isneginf"},
    Family{kElementwise | kArithmetic | kCasts | kOverwrites, "cast copy"},
    Family{kElementwise | kMoves, "clone relu tril triu"},
    Family{kElementwise | kArithmetic, "squared_difference leaky_relu tanh_grad sigmoid_grad mul_no_nan"},
    Family{kElementwise | kHasPoles, "sqrt_grad rsqrt_grad reciprocal_grad"},
};

constexpr std::array kMovingFamilies = {
    Family{
        kMoves,
        "cat stack index unsafe_index index_select index_put index_put_impl index_copy index_fill gather "
        "scatter "
        "take put masked_select masked_scatter embedding flip roll repeat constant_pad_nd reflection_pad1d "
        "reflection_pad2d replication_pad1d replication_pad2d slice_scatter select_scatter diagonal_scatter "
        "diag_embed im2col pixel_shuffle pixel_unshuffle slice_backward select_backward amax amin aminmax "
        "max "
        "min cummax cummin topk sort kthvalue median max_pool2d_with_indices pack_padded_sequence"},
    Family{kMoves,
           "reshape transpose squeeze expand_dims tile broadcast_to slice strided_slice strided_slice_grad "
           "split "
           "split_v unpack pad mirror_pad reverse reverse_sequence matrix_band_part matrix_diag "
           "matrix_diag_part "
           "matrix_set_diag diag diag_part one_hot tensor_scatter_update dynamic_partition dynamic_stitch "
           "max_pool max_pool3d max_pool_grad relu6 relu_grad relu6_grad depth_to_space space_to_depth "
           "space_to_batch_nd batch_to_space_nd segment_max unsorted_segment_max random_shuffle"},
    Family{kElementwise | kMoves | kOverwrites, "fill zero"},
    Family{kElementwise | kMoves, "full scalar_tensor"},
    Family{kElementwise | kMoves | kTemplate, "full_like zeros_like ones_like new_full new_zeros new_ones"},
    Family{kOverwrites, "normal uniform bernoulli exponential random cauchy log_normal geometric"},
    Family{kTemplate, "rand_like randn_like randint_like"},
    Family{kAllocates | kTemplate,
           "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"},
    Family{kIntroduces | kTemplate, "input"},
    Family{kEscapes, "item"},
};

constexpr std::array kMixingFamilies = {
    Family{
        kArithmetic,
        "sum nansum mean cumsum mse_loss mse_loss_backward index_add scatter_add embedding_dense_backward"},
    Family{kArithmetic,
           "l2_loss bias_add_grad avg_pool segment_sum unsorted_segment_sum scatter_nd tensor_scatter_add"},
    Family{kArithmetic | kContracts,
           "einsum mm addmm bmm baddbmm addbmm mv addmv dot matmul convolution convolution_backward"},
    Family{kArithmetic | kUnderflows, "prod cumprod"},
    Family{kArithmetic, "linalg_matrix_exp"},
    Family{kUnderflows, "softmax linalg_det"},
    Family{kMeasures | kNeverMasks, "linalg_vector_norm norm"},
    Family{kNeverMasks, "exp exp2 expm1 pow square squared_difference sinh cosh mm bmm matmul einsum cdist"},
    Family{kNormalisesRow,
           "softmax log_softmax masked_softmax scaled_dot_product_attention multi_head_attention "
           "transformer_encoder_layer"},
    Family{kLoss, "nll_loss binary_cross_entropy_with_logits"},
    Family{kLoss | kNormalisesRow, "cross_entropy"},
    Family{kHasPoles, "ctc_loss linalg_slogdet logdet"},
    Family{kDecides,
           "argmax argmin max min topk sort kthvalue median mode multinomial bernoulli poisson searchsorted "
           "bucketize sign"},
    Family{kSortsNanLast, "sort"},
    Family{kExchanges | kArithmetic, "all_reduce reduce_scatter reduce_to_rank"},
    Family{kExchanges,
           "all_gather all_to_all gather_to_rank scatter_from_rank broadcast_from_rank send recv"},
    Family{kKeepsMasks, "add sub neg log_softmax"},
};

struct Formula {
  std::string_view name;
  double (*apply)(double, double);
};

constexpr std::array kFormulas = {
    Formula{"cast", [](double x, double) { return x; }},
    Formula{"copy", [](double x, double) { return x; }},
    Formula{"add", [](double x, double y) { return x + y; }},
    Formula{"sub", [](double x, double y) { return x - y; }},
    Formula{"neg", [](double x, double) { return -x; }},
    Formula{"abs", [](double x, double) { return std::abs(x); }},
    Formula{"square", [](double x, double) { return x * x; }},
    Formula{"squared_difference", [](double x, double y) { return (x - y) * (x - y); }},
    Formula{"mul", [](double x, double y) { return x * y; }},
    Formula{"div", [](double x, double y) { return x / y; }},
    Formula{"pow", [](double x, double y) { return std::pow(x, y); }},
    Formula{"reciprocal", [](double x, double) { return 1 / x; }},
    Formula{"sqrt", [](double x, double) { return std::sqrt(x); }},
    Formula{"rsqrt", [](double x, double) { return 1 / std::sqrt(x); }},
    Formula{"exp", [](double x, double) { return std::exp(x); }},
    Formula{"exp2", [](double x, double) { return std::exp2(x); }},
    Formula{"expm1", [](double x, double) { return std::expm1(x); }},
};

}  // namespace

OpTraits op_traits(std::string_view neutral_name) {
  const std::string word = " " + std::string(neutral_name) + " ";
  OpTraits traits;
  const auto search = [&](const auto& families) {
    for (const Family& family : families) {
      if ((" " + std::string(family.names) + " ").find(word) == std::string::npos) continue;
      traits.flags |= family.flags;
      if (family.divisor >= 0) traits.divisor = family.divisor;
    }
  };
  search(kElementwiseFamilies);
  search(kMovingFamilies);
  search(kMixingFamilies);
  for (const Formula& formula : kFormulas) {
    if (formula.name == neutral_name) traits.formula = formula.apply;
  }
  return traits;
}

}  // namespace whynan
