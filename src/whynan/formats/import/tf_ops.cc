#include "whynan/formats/import/tf_ops.h"

#include <array>
#include <cctype>
#include <map>

#include "whynan/base/words.h"

namespace whynan::tfdbg {
namespace {

using namespace op_flag;

// A version, as in AddV2, is dropped.
std::string_view without_affixes(std::string_view type) {
  if (type.size() > 2 && type[type.size() - 2] == 'V' && type.back() >= '0' && type.back() <= '9')
    type.remove_suffix(2);
  while (type.starts_with('_')) type.remove_prefix(1);
  return type;
}

bool is_among(std::string_view name, std::string_view names) {
  return (" " + std::string(names) + " ").find(" " + std::string(name) + " ") != std::string::npos;
}

constexpr std::array<std::pair<TfOp::Kind, std::string_view>, 11> kKinds = {{
    {TfOp::kForwards,
     "identity identity_n stop_gradient prevent_gradient snapshot ensure_shape copy copy_host exit ref_exit "
     "ref_identity print send recv host_send host_recv retval eager_const"},
    {TfOp::kBranches, "switch merge ref_switch ref_merge switch_n"},
    {TfOp::kEntersLoop, "enter ref_enter next_iteration ref_next_iteration"},
    {TfOp::kConstant, "const host_const"},
    {TfOp::kFeeds,
     "placeholder placeholder_with_default arg iterator_get_next iterator_get_next_sync optional_get_value "
     "multi_device_iterator_get_next_from_shard restore py_func py_func_stateless eager_py_func "
     "queue_dequeue queue_dequeue_many parse_example parse_tensor decode_raw decode_csv string_to_number"},
    {TfOp::kReadsVariable, "read_variable_op variable resource_gather resource_gather_nd"},
    {TfOp::kAssigns,
     "assign assign_add assign_variable_op assign_add_variable_op strided_slice_assign "
     "resource_strided_slice_assign"},
    {TfOp::kUpdates,
     "assign_sub assign_sub_variable_op scatter_add scatter_sub resource_scatter_add resource_scatter_sub"},
    {TfOp::kCalls,
     "if stateless_if while stateless_while case stateless_case partitioned_call stateful_partitioned_call"},
    {TfOp::kDescribes,
     "shape shape_n size rank zeros_like ones_like broadcast_gradient_args nonzero range all any no_op "
     "assert "
     "var_handle_op tensor_list_length tensor_list_element_shape tensor_list_reserve debug_identity "
     "debug_nan_count debug_numeric_summary"},
    {TfOp::kAsserts, "check_numerics"},
}};

TfOp::Kind kind_of(const std::string& name, const OpTraits& traits) {
  for (const auto& [kind, names] : kKinds) {
    if (is_among(name, names)) return kind;
  }
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  if (starts("apply_") || starts("sparse_apply_") || starts("resource_apply_") ||
      starts("resource_sparse_apply_")) {
    return TfOp::kUpdates;
  }
  if (starts("resource_scatter_") || (starts("scatter_") && name != "scatter_nd")) return TfOp::kAssigns;
  if (starts("tensor_list_") || starts("tensor_array_") || starts("stack_p") || starts("optional_"))
    return TfOp::kStores;
  return traits.is(kCompares | kTests) || starts("logical_") ? TfOp::kDescribes : TfOp::kComputes;
}

}  // namespace

bool TfOp::takes_floats_at(size_t input) const {
  if (traits.is(kSelects) || name == "full" || name == "split") return input > 0;
  if (name == "cat" || name == "stack" || kind == kBranches) return true;
  return !traits.is(kDecides) && (input == 0 || traits.is(kElementwise | kContracts)) &&
         !name.starts_with("random_") && !name.starts_with("stateless_random") && name != "one_hot";
}

TfOp tf_op(std::string_view type) {
  if (type.starts_with("__")) return {"call", {kMoves}, TfOp::kCalls};
  // With oneDNN, which is on by default on Intel processors, the runtime puts its own twin in an op's place.
  for (const std::string_view prefix : {"_MklNative", "_Mkl"}) {
    if (type.starts_with(prefix)) type.remove_prefix(prefix.size());
  }
  TfOp op{neutral_name(Runtime::kTensorFlow, snake_case(without_affixes(type)))};
  op.traits = op_traits(op.name);
  op.kind = kind_of(op.name, op.traits);
  const bool computes =
      op.kind == TfOp::kComputes || op.kind == TfOp::kDescribes || op.kind == TfOp::kUpdates;
  if (!computes) op.traits = {kMoves};
  return op;
}

}  // namespace whynan::tfdbg
