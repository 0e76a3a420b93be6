#include "shadow_ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <cfloat>

#include "tensors.h"

namespace whynan::torch_adapter::shadow {
namespace {

using c10::ScalarType;

// Float8 is for quantising, and stays as it is.
bool is_float(ScalarType type) {
  type = c10::toRealValueType(type);
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

bool is_fine(ScalarType type) { return is_float(type) && c10::elementSize(c10::toRealValueType(type)) >= 4; }

ScalarType wider_than(ScalarType type) { return is_fine(type) ? at::kDouble : at::kFloat; }

int64_t bytes_of(const View& view) {
  return c10::multiply_integers(view.sizes) * static_cast<int64_t>(c10::elementSize(view.type));
}

// The float type, or the complex one made of it if `like` is complex.
ScalarType in_kind_of(ScalarType like, ScalarType type) {
  return c10::isComplexType(like) ? c10::toComplexType(type) : type;
}

at::Tensor view_on(const at::Tensor& flat, const View& view) {
  return tensor_on(flat.storage(), in_kind_of(view.type, flat.scalar_type()), view.sizes, view.strides,
                   view.offset);
}

// Least squares drops the singular values below this share of the largest. A wider type would keep noise.
double default_cut_off(const View& matrix) {
  const double epsilon = c10::toRealValueType(matrix.type) == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  return epsilon * static_cast<double>(std::max(matrix.sizes.end()[-1], matrix.sizes.end()[-2]));
}

// Newer versions of torch count a storage's Python object among its owners, even once nothing else has that.
template <class Storage>
bool is_owned_by_python(Storage& storage) {
  if constexpr (requires { storage.pyobj_slot()->load_pyobj(); }) {
    return storage.pyobj_slot()->load_pyobj() != nullptr;
  } else {
    return false;
  }
}

// The program has had the op's warnings once.
class Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// One run of an operation.
class Run {
 public:
  Run(const Operation& operation, WhynanPrecision precision) : operation_(operation), precision_(precision) {
    // Statistics and scalars in float32 do not make an op in 16 bits any finer.
    const View* largest = nullptr;
    for (const View& view : operation.views) {
      if (is_float(view.type) && (largest == nullptr || bytes_of(view) > bytes_of(*largest))) largest = &view;
    }
    const bool reads_floats = largest != nullptr;
    const bool is_fine_op =
        is_fine(operation.outputs[0].view.type) || (reads_floats && is_fine(largest->type));
    wide_ = is_fine_op || precision.type == kWhynanFloat64 ? at::kDouble : at::kFloat;
    is_wide_cast_ = is_wide() && operation.op && operation.op->schema().name() == "aten::_to_copy";
    widens_integers_ = !reads_floats && is_wide() && operation.op && operation.op->hasTag(at::Tag::pointwise);
  }

  bool on(void* const* inputs, void** outputs) {
    for (int32_t index = 0; index < operation_.input_count; ++index) {
      if (!flats_.emplace_back(static_cast<const Flat*>(inputs[index])->tensor()).defined()) return false;
    }
    torch::jit::Stack stack;
    if (operation_.op) {
      stack = arguments();
      operation_.op->callBoxed(&stack);
    } else {
      stack.emplace_back(view_on(flats_[0], operation_.views[0]).to(operation_.device));
    }
    for (const auto& [view, operand] : written_)
      store(view_on(flats_[view->flat], *view), operand, view->type);
    c10::SmallVector<at::Tensor, 4> made;
    for (const Operation::Output& output : operation_.outputs) {
      if (!made.emplace_back(output.result < 0 ? flats_[output.view.flat] : flat_for(output, stack))
               .defined())
        return false;
    }
    for (const at::Tensor& flat : made) *outputs++ = new Flat(whole_storage_of(flat));
    return true;
  }

 private:
  [[nodiscard]] bool is_wide() const { return precision_.type != kWhynanOwnType; }

  [[nodiscard]] ScalarType computed_in(ScalarType own) const {
    return is_wide() && is_float(own) ? in_kind_of(own, wide_) : own;
  }

  // Of the elements of a Flat that the op makes.
  [[nodiscard]] ScalarType stored_in(ScalarType own) const {
    own = c10::toRealValueType(own);
    if (!is_wide() || !is_float(own)) return own;
    return precision_.type == kWhynanFloat64 ? at::kDouble : wider_than(own);
  }

  [[nodiscard]] at::Tensor rounded_as_asked(const at::Tensor& tensor) const {
    if (precision_.as == 0 || !tensor.is_floating_point()) return tensor;
    const ScalarType type = type_with_dtype(precision_.as);
    if (precision_.scaled_peak == 0 || tensor.numel() == 0) return tensor.to(type).to(tensor.scalar_type());
    const double peak = tensor.nan_to_num(0, 0, 0).abs().max().item<double>();
    const double scale = peak > 0 ? precision_.scaled_peak / peak : 1;
    return tensor.mul(scale).to(type).to(tensor.scalar_type()).div_(scale);
  }

  [[nodiscard]] at::Tensor rounded(const at::Tensor& result, ScalarType own) const {
    if (precision_.rounds_results) return result.to(own);
    return precision_.scaled_peak == 0 ? rounded_as_asked(result) : result;
  }

  void store(const at::Tensor& target, const at::Tensor& result, ScalarType own) const {
    const at::Tensor values = rounded(result, own);
    if (!values.is_alias_of(target)) target.copy_(values);
  }

  // Each storage that the op writes is replaced by a copy.
  void copy_written(int32_t flat, const View& view) {
    if (std::ranges::any_of(written_, [&](const auto& other) { return other.first->flat == flat; })) return;
    ScalarType type = stored_in(view.type);
    if (flat < operation_.input_count) {
      // What the op leaves alone keeps its digits.
      if (flats_[flat].element_size() > static_cast<int64_t>(c10::elementSize(type)))
        type = flats_[flat].scalar_type();
      flats_[flat] = flats_[flat].to(type, false, true);
      return;
    }
    const auto output = std::ranges::find(operation_.outputs, flat,
                                          [](const Operation::Output& one) { return one.view.flat; });
    flats_.resize(std::max<size_t>(flats_.size(), flat + 1));
    flats_[flat] = at::empty({output->elements}, at::TensorOptions(type).device(operation_.device));
  }

  torch::jit::Stack arguments() {
    const Arguments roles{*operation_.plan, {operation_.arguments.begin(), operation_.arguments.end()}};
    torch::jit::Stack stack;
    const View* next = operation_.views.data();
    for (size_t index = 0; index < operation_.arguments.size(); ++index) {
      const c10::IValue& value = operation_.arguments[index];
      const Role role = roles.role(index);
      if (role == kDType && is_wide() && is_float(operation_.outputs[0].view.type) &&
          (value.isNone() || is_float(value.toScalarType()))) {
        const ScalarType own = operation_.outputs[0].view.type;
        stack.emplace_back(is_wide_cast_ ? in_kind_of(own, stored_in(own)) : computed_in(own));
        continue;
      }
      if (is_wide() && value.isNone() && operation_.op->schema().arguments()[index].name() == "rcond") {
        stack.emplace_back(default_cut_off(operation_.views[0]));
        continue;
      }
      stack.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.is_same(Operation::placeholder())) return tensor;
        const View& view = *next++;
        if (is_statistic(*operation_.op, index))
          return view_on(flats_[view.flat], view).to(computed_in(view.type), false, true);
        if (is_wide_cast_) return view_on(flats_[view.flat], view);
        const bool is_written = role == kWritten || role == kOut;
        if (is_written) copy_written(view.flat, view);
        const bool widens = widens_integers_ && !is_written && view.type != at::kBool;
        const at::Tensor operand =
            rounded_as_asked(view_on(flats_[view.flat], view).to(widens ? wide_ : computed_in(view.type)));
        if (is_written) written_.emplace_back(&view, operand);
        return operand;
      }));
    }
    return stack;
  }

  // In the layout of the real result, which later views count on.
  [[nodiscard]] at::Tensor flat_for(const Operation::Output& output, const torch::jit::Stack& results) const {
    const View& view = output.view;
    at::Tensor result;
    for_each_tensor(results[output.result], [&](const at::Tensor& tensor, uint32_t place) {
      if (place == output.place) result = tensor;
    });
    const ScalarType type = stored_in(view.type);
    if (!result.defined() || result.sizes() != c10::IntArrayRef(view.sizes)) return {};
    result = rounded(result, view.type).to(in_kind_of(view.type, type));
    const bool is_laid_out = result.strides() == c10::IntArrayRef(view.strides) &&
                             result.storage_offset() == view.offset &&
                             result.storage().nbytes() == output.elements * c10::elementSize(type);
    if (is_laid_out && is_plain(result)) return flat_tensor(result.storage(), type);
    at::Tensor flat = at::zeros({output.elements}, result.options().dtype(type));
    view_on(flat, view).copy_(result);
    return flat;
  }

  const Operation& operation_;
  WhynanPrecision precision_;
  ScalarType wide_;
  bool widens_integers_;
  bool is_wide_cast_;  // which needs no wide copy of its input
  c10::SmallVector<at::Tensor, 6> flats_;
  c10::SmallVector<std::pair<const View*, at::Tensor>, 2> written_;
};

}  // namespace

at::Tensor Flat::tensor() const {
  const c10::Storage held = borrowed ? c10::Storage(borrowed->lock()) : storage;
  // FSDP frees a weight's memory, and keeps its storage.
  if (!held || held.nbytes() < elements * c10::elementSize(type)) return {};
  return tensor_on(held, type, {elements}, {1}, 0);
}

bool Flat::is_shared() const {
  return borrowed || storage.use_count() > (is_owned_by_python(*storage.unsafeGetStorageImpl()) ? 2 : 1);
}

ScalarType element_type(const at::Tensor& tensor) { return c10::toRealValueType(tensor.scalar_type()); }

Flat whole_storage_of(const at::Tensor& tensor) {
  const ScalarType type = element_type(tensor);
  return {.storage = tensor.storage(),
          .type = type,
          .elements = static_cast<int64_t>(tensor.storage().nbytes() / c10::elementSize(type))};
}

View::View(const at::Tensor& tensor, int32_t flat)
    : sizes(tensor.sizes().begin(), tensor.sizes().end()),
      strides(tensor.strides().begin(), tensor.strides().end()),
      offset(tensor.storage_offset()),
      type(tensor.scalar_type()),
      flat(flat) {}

const at::Tensor& Operation::placeholder() {
  static const at::Tensor& tensor = *new at::Tensor(at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU)));
  return tensor;
}

bool is_statistic(const c10::OperatorHandle& op, size_t argument) {
  return op.schema().arguments()[argument].name().starts_with("running_");
}

bool run(void* operation, void* const* inputs, WhynanPrecision precision, void** outputs) try {
  const OnlyKernels only_kernels;
  const Silence silence;
  return Run(*static_cast<const Operation*>(operation), precision).on(inputs, outputs);
} catch (const std::exception&) {
  return false;
}

void* read(void* flat, const void** data, uint8_t* dtype) try {
  const OnlyKernels only_kernels;
  const at::Tensor tensor = static_cast<const Flat*>(flat)->tensor();
  if (!tensor.defined()) return nullptr;
  const at::Tensor on_host = tensor.cpu();
  *data = on_host.const_data_ptr();
  *dtype = dtype_of(on_host);
  return new Flat(whole_storage_of(on_host));
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace whynan::torch_adapter::shadow
