// The layers of a network, its losses, and their derivatives.

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules layers() {
  constexpr std::string_view kNoVariance = "{op} gave {value}{share}: the variance plus eps is 0 or negative";
  constexpr std::string_view kRaiseEps = "pass an eps above 0, such as 1e-5, and check any stored variance";
  constexpr Explanation kNormNan = {"domain-error", kNoVariance, kRaiseEps};
  constexpr Explanation kNormPole = {"pole", kNoVariance, kRaiseEps};
  constexpr OpTraits kNorm = {.divides_by_norm = true};
  constexpr Explanation kZeroFilter = {
      "zero-over-zero", "a slice of the weight is all 0{share}, and is divided by its norm",
      "initialise every filter or row of a normalised weight with some non-zero value"};
  constexpr Explanation kNoAlignment = {"impossible-alignment",
                                        "a target is too long for its input{share}, so it has probability 0",
                                        "drop such samples, downsample less, or pass zero_infinity=True"};
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names = "convolution conv_tbc conv_depthwise* slow_conv* convolution_overrideable *_convolution "
                "*_convolution_relu *_convolution_add_relu *_convolution_transpose",
       .traits = {kArithmetic | kContracts},
       .tensorflow = "conv conv2d conv3d depthwise_conv2d_native fused_conv2d fused_conv3d "
                     "fused_depthwise_conv2d_native conv2d_with_bias pad_with_conv2d pad_with_fused_conv2d",
       .jax = "conv_general_dilated",
       .onnx = "Conv ConvTranspose FusedConv"},
      {.names = "convolution_backward",
       .traits = {kArithmetic | kContracts},
       .tensorflow = "conv2d_backprop_input conv2d_backprop_filter conv3d_backprop_input "
                     "conv3d_backprop_filter conv2d_backprop_filter_with_bias"},
      {.names = "avg_pool avg_pool*d adaptive_avg_pool*d upsample_* grid_sampler_* cudnn_grid_sampler "
                "*affine_grid_generator embedding_bag embedding_bag_forward_only embedding_dense_backward",
       .traits = {kArithmetic},
       .jax = "reduce_window_sum",
       .onnx = "AveragePool GlobalAveragePool"},
      {.names = "max_pool max_pool3d max_pool*d_with_indices *_max_pool*d max_unpool*d max_pool_grad "
                "reduce_window_min select_and_scatter_add select_and_gather_add",
       .traits = {kMoves},
       .jax = "reduce_window_max",
       .onnx = "GlobalMaxPool"},

      {.names = "relu", .traits = {kElementwise | kMoves}},
      {.names = "relu6", .traits = {kMoves}},
      {.names = "relu_grad relu6_grad", .traits = {.flags = kMoves, .picking_operand = 1}},
      {.names = "threshold_backward hardtanh_backward leaky_relu_backward", .traits = {.picking_operand = 1}},
      {.names = "leaky_relu tanh_grad sigmoid_grad", .traits = {kElementwise | kArithmetic}},
      {.names = "sigmoid softplus", .traits = {kElementwise | kUnderflows}, .jax = "logistic"},
      {.names =
           "prelu prelu_kernel tanh gelu silu mish elu celu selu softsign hardsigmoid hard_sigmoid hardswish "
           "hard_swish hardshrink softshrink threshold thresholded_relu dropout fused_dropout",
       .traits = {kElementwise},
       .onnx = "PRelu"},
      {.names = "glu glu_jvp log_sigmoid_forward rrelu_with_noise*"},

      {.names = "layer_norm",
       .traits = kNorm,
       .onnx = "LayerNormalization",
       .nan = kNormNan,
       .pole = kNormPole},
      {.names = "group_norm",
       .traits = kNorm,
       .onnx = "GroupNormalization",
       .nan = kNormNan,
       .pole = kNormPole},
      {.names = "instance_norm", .onnx = "InstanceNormalization", .nan = kNormNan, .pole = kNormPole},
      {.names = "rms_norm fused_rms_norm",
       .traits = kNorm,
       .onnx = "RMSNormalization SimplifiedLayerNormalization",
       .nan = kNormNan,
       .pole = kNormPole},
      {.names = "batch_norm batch_norm_* *_batch_norm",
       .torch = "batch_norm_legit batch_norm_legit_no_training batch_norm_with_update cudnn_batch_norm",
       .onnx = "BatchNormalization",
       .nan = kNormNan,
       .pole = kNormPole},
      {.names = "weight_norm", .torch = "weight_norm_interface", .nan = kZeroFilter, .pole = kZeroFilter},

      {.names = "softmax sparse_softmax", .traits = {kNormalisesRow | kUnderflows}, .torch = "safe_softmax"},
      {.names = "log_softmax sparse_log_softmax", .traits = {kNormalisesRow | kKeepsMasks}},
      {.names = "scaled_dot_product_attention multi_head_attention group_query_attention masked_softmax "
                "*_attention_forward *_attention_forward_no_dropout_inplace "
                "scaled_dot_product_fused_attention_overrideable triton_*_attention",
       .traits = {kNormalisesRow},
       .torch = "scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention "
                "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention",
       .onnx = "Attention"},
      {.names = "transformer_encoder_layer",
       .traits = {kNormalisesRow},
       .torch = "transformer_encoder_layer_fwd"},
      {.names = "transform_bias_rescale_qkv cudnn_rnn miopen_rnn mkldnn_rnn_layer lstm_mps thnn_fused_*_cell "
                "quantized_gru quantized_lstm fused_moving_avg_obs_fq_helper*"},

      {.names = "mse_loss mse_loss_backward huber_loss smooth_l1_loss", .traits = {kArithmetic}},
      {.names = "nll_loss",
       .traits = {kLoss},
       .torch = "nll_loss_forward nll_loss2d_forward",
       .onnx = "NegativeLogLikelihoodLoss",
       .nan = {"empty-reduction", "{op} has no element to work on: every target is ignored or has weight 0",
               "skip the empty case, or sum and divide by a count that is at least 1"}},
      {.names = "binary_cross_entropy_with_logits", .traits = {kLoss}},
      {.names = "cross_entropy",
       .traits = {kLoss | kNormalisesRow},
       .tensorflow = "softmax_cross_entropy_with_logits sparse_softmax_cross_entropy_with_logits",
       .onnx = "SoftmaxCrossEntropyLoss"},
      {.names = "binary_cross_entropy assert_async",
       .traits = {.asserts_on_gpu = true, .checks_values = true}},
      {.names = "soft_margin_loss multi_margin_loss multilabel_margin_loss_forward"},
      {.names = "ctc_loss miopen_ctc_loss",
       .traits = {kHasPoles},
       .torch = "cudnn_ctc_loss",
       .nan = kNoAlignment,
       .pole = kNoAlignment},

      {.names = "fused_adam fused_adamw fused_adagrad",
       .nan = {"zero-over-zero",
               "the update is 0/0{share}: the gradient has been 0 there, and eps is 0 or rounds to it",
               "pass an eps above 0 that the weights' type can hold, such as {tiny}"}},
      {.names = "fused_sgd standard_gamma sample_dirichlet"},
      // A birth in one of these is explained by the `slope` of the forward op's rule.
      {.names = "*_backward *_backward_* standard_gamma_grad dirichlet_grad"},
  });
  return kRules;
}

}  // namespace whynan::op_family
