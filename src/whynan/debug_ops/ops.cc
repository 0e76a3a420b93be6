#include "whynan/debug_ops/ops.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "whynan/formats/tensorflow/graph_def.h"
#include "whynan/formats/tfdbg/summary_vectors.h"
#include "whynan/health/device/scans.h"
#include "whynan/health/distribution.h"

namespace whynan::tfdbg {
namespace {

tf::Tensor forwarded(const tf::Tensor& input) {
  return {input.type, input.shape, input.strides, input.initialized, input.view().data, {}, input.strings};
}

tf::Tensor nothing(tf::DataType type) { return {.type = type, .shape = {0}}; }

void expect_real(const tf::Tensor& input, std::string_view op) {
  const DTypeInfo& type = info(tf::dtype_of(input.type));
  if (type.kind != DTypeKind::kComplex && type.kind != DTypeKind::kUnknown) return;
  throw std::invalid_argument(
      fmt::format("{} takes real numbers, not {}", op, input.type == tf::kString ? "strings" : type.name));
}

class Publisher {
 public:
  Publisher(const Watch& watch, std::string debug_op) : watch_(watch) {
    tf::TensorName name = tf::parse_tensor_name(watch.tensor_name);
    key_ = {watch.device, std::move(name.node), name.slot, std::move(debug_op)};
  }

  [[nodiscard]] bool is_gated_off() const {
    return watch_.gated && std::none_of(watch_.sinks.begin(), watch_.sinks.end(),
                                        [&](const auto& sink) { return sink->is_open(key_.text()); });
  }

  // One sink's failure costs the others nothing.
  void publish(const tf::Tensor& tensor) const {
    const auto time = static_cast<int64_t>(tf::seconds_since_1970() * 1e6);
    std::exception_ptr failure;
    for (const auto& sink : watch_.sinks) {
      try {
        if (!watch_.gated || sink->is_open(key_.text())) sink->publish(key_, tensor, time);
      } catch (const std::exception&) {
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  }

 private:
  const Watch& watch_;
  WatchKey key_;
};

// The check is the faster scan, and for a finite tensor it gives these counts too.
Health count_non_finite(const TensorView& view, const ScanOptions& scan) {
  if (!is_inexact(view.dtype)) return {.count = element_count(view.shape)};
  const Health checked = check(view, scan);
  return checked.has_non_finite() ? summarize(view, scan) : checked;
}

// The values beyond the bounds are the smallest and the largest, so their number tells their signs.
void count_as_infinite(Health& health, const TensorView& view, const SummaryOptions& options) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double lower = std::isfinite(options.lower_bound) ? options.lower_bound : -kInfinity;
  const double upper = std::isfinite(options.upper_bound) ? options.upper_bound : kInfinity;
  if (health.min > lower && health.max < upper) return;
  const Beyond beyond = count_beyond(view, lower, upper);
  const auto move = [](int64_t count, std::initializer_list<int64_t*> from, int64_t& to) {
    to += count;
    for (int64_t* source : from) {
      const int64_t taken = std::min(count, *source);
      *source -= taken;
      count -= taken;
    }
  };
  move(beyond.below, {&health.negative, &health.zero, &health.positive}, health.neg_inf);
  move(beyond.above, {&health.positive, &health.zero, &health.negative}, health.pos_inf);
}

tf::DataType real_type_of(const TensorView& input) {
  const tf::DataType type = tf::data_type_of(input.dtype);
  expect_real({type}, "DebugNumericSummaryV2");
  return type;
}

void expect_v2_options(Mode mode, int64_t tensor_id, DType output_dtype) {
  if (output_dtype != DType::kFloat32 && output_dtype != DType::kFloat64) {
    throw std::invalid_argument("output_dtype must be float32 or float64");
  }
  const int digits = output_dtype == DType::kFloat32 ? 24 : 53;
  if (mode != Mode::kReduceInfNanThreeSlots && tensor_id > int64_t{1} << digits) {
    throw std::invalid_argument(fmt::format(
        "DebugNumericSummaryV2Op requires tensor_id to be less than or equal to (2^{}). Given tensor_id:{}",
        digits, tensor_id));
  }
}

tf::Tensor summary_v2(const TensorView& view, tf::DataType type, Mode mode, int64_t tensor_id,
                      DType output_dtype, const ScanOptions& scan) {
  expect_v2_options(mode, tensor_id, output_dtype);
  Health health{.count = element_count(view.shape)};
  if (mode == Mode::kCurtHealth || mode == Mode::kReduceInfNanThreeSlots) {
    if (is_inexact(view.dtype)) health = check(view, scan);
  } else if (mode == Mode::kConciseHealth) {
    health = count_non_finite(view, scan);
  } else if (mode == Mode::kFullHealth) {
    health = summarize(view, scan);
  }
  return v2_summary_vector(mode, tensor_id, type, view.shape, health, output_dtype);
}

}  // namespace

tf::Tensor identity(const tf::Tensor& input, const Watch& watch) {
  const Publisher publisher(watch, "DebugIdentity");
  if (publisher.is_gated_off()) return nothing(input.type);
  publisher.publish(input);
  return forwarded(input);
}

tf::Tensor nan_count(const tf::Tensor& input, const Watch& watch, const ScanOptions& scan) {
  expect_real(input, "DebugNanCount");
  const Publisher publisher(watch, "DebugNanCount");
  if (publisher.is_gated_off()) return nothing(tf::data_type_of(DType::kInt64));
  const int64_t count = input.initialized ? count_non_finite(input.view(), scan).nan : 0;
  const Shape shape = {1};
  tf::Tensor output = tf::Tensor::copy({&count, DType::kInt64, shape});
  publisher.publish(output);
  return output;
}

tf::Tensor numeric_summary(const tf::Tensor& input, const SummaryOptions& options, const Watch& watch,
                           const ScanOptions& scan) {
  expect_real(input, "DebugNumericSummary");
  const Publisher publisher(watch, "DebugNumericSummary");
  if (publisher.is_gated_off()) return nothing(tf::data_type_of(DType::kFloat64));
  const Shape empty = {0};
  const TensorView view = input.initialized ? input.view() : TensorView{nullptr, DType::kFloat64, empty};
  Health health = summarize(view, scan);
  double variance = health.variance();
  if (health.count <= kSummedInOrder) {
    const Moments plain = moments_in_order(view);
    if (std::isfinite(plain.mean) && std::isfinite(plain.variance))
      std::tie(health.mean, variance) = std::pair(plain.mean, plain.variance);
  }
  count_as_infinite(health, view, options);
  tf::Tensor output = v1_summary_vector(input, health, variance);
  if (!options.mute_if_healthy || health.nan + health.neg_inf + health.pos_inf > 0) publisher.publish(output);
  return output;
}

tf::Tensor numeric_summary_v2(const tf::Tensor& input, Mode mode, int64_t tensor_id, DType output_dtype,
                              const ScanOptions& scan) {
  expect_real(input, "DebugNumericSummaryV2");
  if (!input.initialized) throw std::invalid_argument("DebugNumericSummaryV2 takes no uninitialised tensor");
  return summary_v2(input.view(), input.type, mode, tensor_id, output_dtype, scan);
}

tf::Tensor numeric_summary_v2(const TensorView& input, Mode mode, int64_t tensor_id, DType output_dtype,
                              const ScanOptions& scan) {
  return summary_v2(input, real_type_of(input), mode, tensor_id, output_dtype, scan);
}

size_t enqueue_numeric_summary_v2(const TensorView& input, Mode mode, int64_t tensor_id, DType output_dtype,
                                  void* output, void* stream) {
  if (input.device != Device::kCuda) throw std::invalid_argument("the tensor is not in CUDA memory");
  expect_v2_options(mode, tensor_id, output_dtype);
  const VectorRecipe recipe =
      v2_recipe(mode, tensor_id, real_type_of(input), input.shape, element_count(input.shape), output_dtype);
  device::to_python_later(input, recipe, output, stream);
  return recipe.size;
}

tf::Tensor identity_v2(const tf::Tensor& input, const TraceOptions& options) {
  std::vector<std::filesystem::path> roots;
  std::transform(options.debug_urls.begin(), options.debug_urls.end(), std::back_inserter(roots), folder_of);
  const GraphTrace trace{
      tf::seconds_since_1970(), options.context_id, options.op_name, options.output_slot, options.mode,
      forwarded(input),         options.device};
  for (const std::filesystem::path& root : roots) {
    V2Writer::shared(root, options.run_id, options.circular_buffer_size)->add(encode(trace));
  }
  return forwarded(input);
}

bool copy_is_needed(const tf::Tensor& input, std::string_view tensor_name,
                    std::span<const std::string> debug_ops_spec) {
  bool enabled = false;
  for (const std::string& spec : debug_ops_spec) {
    // The op's own attributes may hold semicolons, so the URL is found from the right.
    const size_t url = spec.size() > 2 ? spec.rfind(';', spec.size() - 3) : std::string::npos;
    if (url == std::string::npos || url == 0 || !(spec.ends_with(";0") || spec.ends_with(";1"))) {
      throw std::invalid_argument(
          fmt::format("\"{}\" is not of the form DebugOp;URL;0 or DebugOp;URL;1", spec));
    }
    const auto sink = sink_for(std::string_view(spec).substr(url + 1, spec.size() - url - 3));
    const tf::TensorName name = tf::parse_tensor_name(tensor_name);
    const WatchKey key{
        .node = name.node, .slot = name.slot, .debug_op = spec.substr(0, spec.find_first_of("(;"))};
    enabled = enabled || spec.ends_with('0') || sink->is_open(key.text());
  }
  return enabled && input.has_numbers();
}

tf::Tensor copy(const tf::Tensor& input, std::string_view tensor_name,
                std::span<const std::string> debug_ops_spec) {
  if (!copy_is_needed(input, tensor_name, debug_ops_spec)) return forwarded(input);
  tf::Tensor snapshot = tf::Tensor::copy(input.view());
  snapshot.type = input.type;
  return snapshot;
}

}  // namespace whynan::tfdbg
