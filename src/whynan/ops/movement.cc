// Ops that make, copy or rearrange tensors, and compute nothing.

#include "whynan/ops/families.h"

namespace whynan::op_family {

Rules movement() {
  static constexpr auto kRules = std::to_array<OpRule>({
      {.names = "input", .traits = {kIntroduces | kTemplate}, .torch = "lift_fresh lift_fresh_copy set"},
      {.names = "load parameter buffer", .traits = {kIntroduces | kTemplate}, .onnx = "Constant"},
      {.names = "empty empty_* new_empty new_empty_strided", .traits = {kAllocates | kTemplate}},
      {.names = "full scalar_tensor",
       .traits = {kElementwise | kMoves},
       .tensorflow = "fill",
       .onnx = "ConstantOfShape"},
      {.names = "fill zero", .traits = {kElementwise | kMoves | kOverwrites}},
      {.names = "full_like zeros_like ones_like new_full new_zeros new_ones",
       .traits = {kElementwise | kMoves | kTemplate}},
      {.names = "normal", .traits = {.flags = kOverwrites, .checks_values = true}},
      {.names = "uniform exponential random cauchy log_normal geometric", .traits = {kOverwrites}},
      {.names = "rand_like randn_like randint_like normal_functional new_zeros_with_same_feature_meta",
       .traits = {kTemplate}},
      {.names = "zeros ones eye arange range linspace logspace rand randn randint randperm philox_* *_window "
                "fft_*freq efficientzerotensor from_file"},

      {.names = "clone identity tril triu trilu lazy_clone",
       .traits = {kElementwise | kMoves},
       .jax = "copy"},
      {.names = "cat chunk_cat concat_from_sequence",
       .traits = {kMoves},
       .tensorflow = "concat",
       .jax = "concatenate",
       .onnx = "Concat"},
      {.names = "stack", .traits = {kMoves}, .tensorflow = "pack"},
      {.names = "broadcast_to", .traits = {kMoves}, .jax = "broadcast_in_dim", .onnx = "Expand"},
      {.names = "expand_dims", .traits = {kMoves}, .onnx = "Unsqueeze"},
      {.names = "reverse", .traits = {kMoves}, .jax = "rev"},
      {.names = "embedding", .traits = {kMoves | kLooksUp}},
      {.names = "gather",
       .traits = {kMoves | kLooksUp},
       .tensorflow = "gather_nd",
       .nan = {"domain-error",
               "an index is out of range{share}, and JAX gives NaN there in place of an error",
               "check the ids or labels against the size of the axis; replace an ignored label such as -100 "
               "before the lookup"}},
      {.names =
           "index unsafe_index unsafe_masked_index index_select take masked_select gather_elements "
           "gather_nd compress select slice strided_slice dynamic_slice narrow_copy split split_v split_copy "
           "split_with_sizes_copy unsafe_split* unbind_copy unpack unstack diag_part matrix_diag_part "
           "dynamic_partition unique unique2 unique_* lu_unpack",
       .traits = {kMoves}},
      {.names = "index_put index_put_impl unsafe_index_put index_copy index_fill scatter put masked_scatter "
                "slice_scatter select_scatter diagonal_scatter as_strided_scatter dynamic_update_slice "
                "tensor_scatter_update dynamic_stitch matrix_set_diag one_hot slice_backward select_backward "
                "strided_slice_grad",
       .traits = {kMoves}},
      {.names =
           "reshape reshape_copy unsafe_view flatten transpose squeeze tile repeat repeat_interleave flip "
           "roll rot90 reverse_sequence random_shuffle channel_shuffle pixel_shuffle pixel_unshuffle "
           "depth_to_space space_to_depth space_to_batch_nd batch_to_space_nd im2col pad constant_pad_nd "
           "mirror_pad reflection_pad*d replication_pad*d diag diag_embed block_diag matrix_diag "
           "matrix_band_part pack_padded_sequence",
       .traits = {kMoves}},
      {.names = "optional optional_get_element sequence_at sequence_construct sequence_erase sequence_insert "
                "split_to_sequence zip_map",
       .traits = {kMoves}},
      // From one layout or device to another.
      {.names =
           "to_dense to_mkldnn to_padded_tensor to_sparse* sparse_coo_tensor* sparse_compressed_tensor* "
           "sparse_mask* spdiags coalesced copy_sparse_to_sparse nested_from_padded* nested_tensor_from_mask "
           "nested_tensor_from_tensor_list jagged_to_padded_dense_forward padded_dense_to_jagged_forward "
           "mkldnn_reorder_* mkldnn_reshape mkldnn_transpose cudnn_rnn_flatten_weight cslt_compress "
           "sparse_semi_structured_apply* sparse_semi_structured_tile pin_memory copy_from* lift",
       .traits = {kMoves}},
      {.names = "dequantize", .traits = {kArithmetic}},

      // These work on integers or on a tensor's description, and so neither make nor hide a non-finite value.
      {.names =
           "bitwise_* gcd lcm *shift tril_indices triu_indices int_repr convert_indices_* convert_weight_* "
           "dyn_quant_pack_* make_per_*_quantized_tensor q_per_channel_* resize* sparse_resize* sparse_dim "
           "dense_dim is_* has_same_storage_numel nested_compute_* nested_tensor_s* "
           "nested_tensor_from_mask_left_aligned *assert_* *sym_constrain_* make_dep_token validate_* "
           "use_*_ctc_loss fused_sdp_choice cslt_sparse_mm_search cudnn_init_dropout_state "
           "fill_mem_eff_dropout_mask record_stream shallow_copy_data print foobar test_*"},
  });
  return kRules;
}

}  // namespace whynan::op_family
