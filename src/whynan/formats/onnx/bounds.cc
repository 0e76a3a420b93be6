#include "whynan/formats/onnx/bounds.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "whynan/base/thresholds.h"
#include "whynan/base/words.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/health/scan.h"

namespace whynan::onnx {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 18U;

bool is_about_size(Need need) { return need >= Need::kNoNanInFusion; }

bool meets(const Bound& bound, Need need) {
  const bool is_finite = !bound.may_be_nan && !bound.may_be_infinite;
  const bool is_safe = bound.largest <= threshold::kSafeToSquare;
  if (need == Need::kSafeToSquare) return is_safe;
  if (need == Need::kFiniteAndSafeToSquare) return is_safe && is_finite;
  return need == Need::kFinite ? is_finite : !bound.may_be_nan;
}

Bound bound_of_weights(const Stored& stored, std::optional<std::string_view> bytes) {
  if (!bytes) return {};
  const std::string listed = bytes->empty() ? listed_floats_in(stored.tensor) : "";
  if (bytes->empty()) bytes = listed;
  const DType dtype = dtype_of(stored.type);
  double size = info(dtype).size;
  for (const int64_t side : stored.shape) size *= static_cast<double>(side);
  if (!(size >= 0 && size <= static_cast<double>(bytes->size()))) return {};
  const bool is_small = size <= static_cast<double>(threshold::kElementsToSummarise * info(dtype).size);
  Bound bound{.largest = 0, .may_be_nan = false, .may_be_infinite = false, .stored = &stored};
  std::vector<double> aligned;
  for (std::string_view left = bytes->substr(0, static_cast<size_t>(size)); !left.empty();) {
    const std::string_view chunk = left.substr(0, kChunkBytes);
    left.remove_prefix(chunk.size());
    aligned.resize(chunk.size() / sizeof(double) + 1);
    std::memcpy(aligned.data(), chunk.data(), chunk.size());
    const int64_t count = std::ssize(chunk) / info(dtype).size;
    const Health health =
        (is_small ? summarize : check)({aligned.data(), dtype, {&count, 1}}, {.threads = 1});
    bound.largest = std::max(bound.largest, health.largest);
    bound.may_be_nan = bound.may_be_nan || health.has_nan;
    bound.may_be_infinite = bound.may_be_infinite || health.has_pos_inf || health.has_neg_inf;
    if (is_small && health.positive == count) bound.least = health.min;
  }
  return bound;
}

// Text can be cast to any number.
Bound bound_of_integers(const Bounds::Value& value) {
  const graph::Type& type = value.type;
  if (type.kind == graph::Type::kString) return {};
  const int bits = type.dtype == DType::kBool ? 0 : 8 * std::max(info(type.dtype).size, 1);
  return {.largest = std::ldexp(1.0, bits),
          .may_be_nan = false,
          .may_be_infinite = false,
          .stored = value.stored};
}

// Whether an operand's numbers become part of the result, as an index's do not.
bool is_data(const Bounds::Value& value, size_t operand, const graph::Type& type) {
  if (value.growth == Growth::kPasses || value.growth == Growth::kContractsBytes) return true;
  const std::string_view op = value.step->op_type;
  if (is_one_of(op, {"Cast", "CastLike"})) return operand == 0;
  return may_be_float(type) || op == "DequantizeLinear";
}

// The runtime may fuse such an op with the ones before it, which a check in between would prevent.
bool is_fused_with_operands(const Bounds::Value& value, Need need) {
  const Growth growth = value.growth;
  // Anywhere but after a convolution, a product is likely to be the end of a norm or of an activation.
  if (growth == Growth::kMultiplies) return need == Need::kNoNanInFusion;
  return growth == Growth::kSums || growth == Growth::kScales || growth == Growth::kContracts ||
         (growth == Growth::kPicks && is_one_of(value.step->op_type, {"Cast", "Dropout", "Identity"}));
}

}  // namespace

size_t Bounds::add(Value value) {
  values_.push_back(std::move(value));
  return values_.size() - 1;
}

void Bounds::note_use(size_t value, std::string_view use) {
  if (value != kOmitted) values_[value].use = use;
}

void Bounds::require(size_t value, Need need) {
  if (value != kOmitted && may_be_float(values_[value].type)) needs_.emplace_back(value, need);
}

// A feed that only reaches a softmax may be a mask, which is neither finite nor moderate.
void Bounds::check_feeds_that_matter() {
  std::vector<bool> matters(values_.size());
  for (const auto& [value, need] : needs_) matters[value] = matters[value] || is_about_size(need);
  for (size_t index = values_.size(); index-- > 0;) {
    const Value& value = values_[index];
    if (!matters[index] || !may_be_float(value.type)) continue;
    is_checked_[index] = value.is_feed;
    if (value.growth == Growth::kUnknown || (value.step != nullptr && value.step->op_type == "Softmax"))
      continue;
    for (const size_t operand : value.operands) {
      if (operand != kOmitted) matters[operand] = true;
    }
  }
}

Bound Bounds::computed(size_t index) const {
  const Value& value = values_[index];
  if (!may_be_float(value.type) && value.growth != Growth::kContractsBytes) return bound_of_integers(value);
  if (is_checked_[index]) {
    const bool has_limit = value.is_feed && is_inexact(value.type.dtype);
    return {has_limit ? std::min(limit_, info(value.type.dtype).largest) : limit_, false, false};
  }
  if (value.stored != nullptr) return weights_.at(index);
  if (value.growth == Growth::kUnknown) return {};
  std::vector<std::optional<Bound>> operands(value.operands.size());
  for (size_t operand = 0; operand < operands.size(); ++operand) {
    const size_t from = value.operands[operand];
    // A name with no value here is that of a sparse initializer.
    if (from == kOmitted && (value.growth == Growth::kPasses || !value.step->inputs[operand].empty()))
      return {};
    if (from != kOmitted && is_data(value, operand, values_[from].type)) operands[operand] = bounds_[from];
  }
  return bound_after(value.growth, value.step, operands, value.type.dtype);
}

const Bound& Bounds::bound_of(size_t value) {
  while (bounds_.size() <= value) bounds_.push_back(computed(bounds_.size()));
  return bounds_[value];
}

// Goes back along the widest operand, to where no fusion is lost: best to what a convolution or a product of
// matrices takes.
size_t Bounds::value_to_check(size_t value, Need need) const {
  const bool counts_non_finite = need != Need::kSafeToSquare;
  const auto width = [&](size_t index) {
    const Bound& bound = bounds_[index];
    return std::tuple(counts_non_finite && bound.may_be_nan, counts_non_finite && bound.may_be_infinite,
                      bound.largest);
  };
  while (is_fused_with_operands(values_[value], need)) {
    size_t widest = kOmitted;
    for (const size_t operand : values_[value].operands) {
      if (operand == kOmitted || !may_be_float(values_[operand].type)) continue;
      if (widest == kOmitted || width(operand) > width(widest)) widest = operand;
    }
    if (widest == kOmitted || width(widest) <= std::tuple(false, false, limit_)) break;
    if (values_[value].growth == Growth::kContracts) return widest;
    value = widest;
  }
  return value;
}

// Empty if the checks are too few for that limit.
std::optional<std::vector<size_t>> Bounds::probes_at(double limit) {
  limit_ = limit;
  bounds_.clear();
  std::vector<size_t> probed;
  for (const auto& [value, need] : needs_) {
    if (meets(bound_of(value), need)) continue;
    if (is_about_size(need)) return std::nullopt;
    if (probed.empty() || probed.back() != value) probed.push_back(value);
  }
  return probed;
}

Bounds::Checks Bounds::solve(const ReadStored& read) {
  if (needs_.empty()) return {};
  std::ranges::sort(needs_);
  is_checked_.assign(values_.size(), false);
  check_feeds_that_matter();
  for (size_t index = 0; index < values_.size(); ++index) {
    const Value& value = values_[index];
    if (value.stored != nullptr)
      weights_[index] = is_inexact(value.type.dtype)
                            ? bound_of_weights(*value.stored, read(value.name, *value.stored))
                            : Bound{};
  }
  limit_ = threshold::kModerateSize;
  for (const auto& [value, need] : needs_) {
    // Each round checks a value that was not, and a checked value meets every need.
    while (is_about_size(need) && !meets(bound_of(value), need)) {
      const size_t checked = value_to_check(value, need);
      is_checked_[checked] = true;
      bounds_.resize(checked);
    }
  }
  Checks checks{.limit = limit_, .rests_on_weights = true};
  checks.probed = probes_at(checks.limit).value_or(checks.probed);
  // The same checks may allow for more, as for a feed of timestamps.
  for (double limit = 16 * checks.limit; limit <= threshold::kSafeToSquare; limit *= 16) {
    if (probes_at(limit) != checks.probed) break;
    checks.limit = limit;
  }
  for (size_t index = 0; index < values_.size(); ++index) {
    if (is_checked_[index]) (values_[index].is_feed ? checks.feeds : checks.sized).push_back(index);
  }
  return checks;
}

}  // namespace whynan::onnx
