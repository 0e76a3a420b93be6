#include "whynan/formats/tfdbg/summary_vectors.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>

#include "whynan/base/error.h"

namespace whynan::tfdbg {
namespace {

constexpr size_t kV1Slots = 14;
constexpr size_t kShapeSlots = 6;

template <class... Numbers>
std::vector<double> slots_of(Numbers... numbers) {
  return {static_cast<double>(numbers)...};
}

tf::Tensor vector_of(const std::vector<double>& slots, DType dtype) {
  const Shape shape = {std::ssize(slots)};
  if (dtype == DType::kFloat64) return tf::Tensor::copy({slots.data(), dtype, shape});
  const std::vector<float> narrow(slots.begin(), slots.end());
  return tf::Tensor::copy({narrow.data(), dtype, shape});
}

[[noreturn, gnu::noinline]] void refuse_count(double value) {
  throw Error(fmt::format("a summary has the absurd count {}", value));
}

class Slots {
 public:
  Slots(const tf::Tensor& vector, size_t least, size_t most) : view_(vector.view()) {
    if (!vector.has_numbers() || vector.shape.size() != 1 || size() < least || size() > most) {
      throw Error(fmt::format("a summary is not a vector of {} numbers", least));
    }
    stride_ = vector.strides.empty() ? info(view_.dtype).size : vector.strides[0];
  }

  [[nodiscard]] size_t size() const { return static_cast<size_t>(view_.shape[0]); }

  double operator[](size_t index) const {
    const char* element = static_cast<const char*>(view_.data) + static_cast<int64_t>(index) * stride_;
    if (view_.dtype != DType::kFloat64) return load_element(view_.dtype, element);
    double value = 0;
    std::memcpy(&value, element, sizeof value);
    return value;
  }

  [[nodiscard]] int64_t count(size_t index) const {
    const double value = (*this)[index];
    if (!(value >= 0 && value <= 0x1p53)) refuse_count(value);
    return static_cast<int64_t>(value);
  }

  [[nodiscard]] DType dtype(size_t index) const {
    return tf::dtype_of(static_cast<tf::DataType>(count(index)));
  }

  [[nodiscard]] Shape shape(size_t first, size_t rank) const {
    Shape shape;
    double bound = 1;
    for (size_t axis = 0; axis < rank; ++axis)
      bound *= std::max<double>(shape.emplace_back(count(first + axis)), 1);
    if (bound > 0x1p53) throw Error("a summary has an absurd shape");
    return shape;
  }

 private:
  TensorView view_;
  int64_t stride_ = 0;
};

void set_counts(Health& health, int64_t count, int64_t neg_inf, int64_t pos_inf, int64_t nan) {
  health.known = Health::kCount | Health::kFlags | Health::kNonFiniteCounts;
  std::tie(health.count, health.neg_inf, health.pos_inf, health.nan) = std::tie(count, neg_inf, pos_inf, nan);
  std::tie(health.has_neg_inf, health.has_pos_inf, health.has_nan) =
      std::tuple(neg_inf > 0, pos_inf > 0, nan > 0);
}

void read_signs(const Slots& slots, size_t first, Health& health) {
  health.known |= Health::kSignCounts;
  health.negative = slots.count(first);
  health.zero = slots.count(first + 1);
  health.positive = slots.count(first + 2);
}

}  // namespace

tf::Tensor v1_summary_vector(const tf::Tensor& input, const Health& h, double variance) {
  std::vector<double> slots =
      slots_of(input.initialized, h.count, h.nan, h.neg_inf, h.negative, h.zero, h.positive, h.pos_inf, h.min,
               h.max, h.mean, variance, input.type, input.shape.size());
  slots.insert(slots.end(), input.shape.begin(), input.shape.end());
  return vector_of(slots, DType::kFloat64);
}

VectorRecipe v2_recipe(Mode mode, int64_t id, tf::DataType type, ShapeView shape, int64_t count,
                       DType output_dtype) {
  using enum VectorRecipe::Slot;
  std::vector<double> constants;
  std::vector<VectorRecipe::Slot> measured;
  switch (mode) {
    case Mode::kCurtHealth:
      constants = slots_of(id);
      measured = {kAnyNonFinite};
      break;
    case Mode::kConciseHealth:
      constants = slots_of(id, count);
      measured = {kNegInfCount, kPosInfCount, kNanCount};
      break;
    case Mode::kFullHealth:
      constants = slots_of(id, -1, type, shape.size(), count);
      measured = {kNegInfCount, kPosInfCount, kNanCount, kNegativeCount, kZeroCount, kPositiveCount};
      break;
    case Mode::kShape:
      constants = slots_of(id, type, shape.size(), count);
      for (const int64_t extent : shape.last(std::min(shape.size(), kShapeSlots)))
        constants.push_back(static_cast<double>(extent));
      constants.resize(4 + kShapeSlots);
      break;
    case Mode::kReduceInfNanThreeSlots:
      measured = {kNegInfIfAny, kPosInfIfAny, kNanIfAny};
      break;
    default:
      throw std::invalid_argument(
          fmt::format("Unimplemented tensor debug mode: {}", static_cast<int32_t>(mode)));
  }
  VectorRecipe recipe{.size = static_cast<uint8_t>(constants.size() + measured.size()),
                      .is_float64 = output_dtype == DType::kFloat64};
  std::copy(constants.begin(), constants.end(), recipe.constants);
  std::copy(measured.begin(), measured.end(), recipe.slots + constants.size());
  return recipe;
}

tf::Tensor v2_summary_vector(Mode mode, int64_t id, tf::DataType type, ShapeView shape, const Health& h,
                             DType output_dtype) {
  const VectorRecipe recipe = v2_recipe(mode, id, type, shape, h.count, output_dtype);
  const auto at_least = [](int64_t count, bool is_there) {
    return std::max<int64_t>(count, is_there ? 1 : 0);
  };
  const VectorRecipe::Counts counts{at_least(h.nan, h.has_nan),
                                    at_least(h.pos_inf, h.has_pos_inf),
                                    at_least(h.neg_inf, h.has_neg_inf),
                                    h.negative,
                                    h.zero,
                                    h.positive};
  std::vector<double> slots(recipe.size);
  for (int index = 0; index < recipe.size; ++index) slots[index] = recipe.value(index, counts);
  return vector_of(slots, output_dtype);
}

std::pair<bool, bool> passed_bounds(const Health& health, const Bounds* bounds) {
  if (bounds == nullptr) {
    return {health.min < 0 && health.negative == 0 && health.has_neg_inf,
            health.max > 0 && health.positive == 0 && health.has_pos_inf};
  }
  return {std::isfinite(bounds->lower) && health.min <= bounds->lower,
          std::isfinite(bounds->upper) && health.max >= bounds->upper};
}

Reading read_v1_summary(const tf::Tensor& vector) {
  const Slots slots(vector, kV1Slots, kV1Slots + 254);
  Reading reading{slots.dtype(12), slots.shape(kV1Slots, slots.size() - kV1Slots)};
  if (slots[0] == 0) return reading;
  Health& health = reading.health;
  set_counts(health, slots.count(1), slots.count(3), slots.count(7), slots.count(2));
  read_signs(slots, 4, health);
  health.known |= Health::kRange | Health::kMoments | Health::kLargest;
  std::tie(health.min, health.max, health.mean) = std::tuple(slots[8], slots[9], slots[10]);
  if (health.min > health.max) return reading;
  health.largest = std::max(-health.min, health.max);
  health.m2 = static_cast<long double>(slots[11]) * health.finite();
  return reading;
}

Reading read_nan_count(const tf::Tensor& vector) {
  const int64_t count = Slots(vector, 1, 1).count(0);
  // With no NaN there may still be infinities, so the flags are unknown.
  return {.health = {.known = count > 0 ? Health::kFlags : 0U, .has_nan = count > 0, .nan = count}};
}

void read_v2_summary(Mode mode, const tf::Tensor& vector, Reading& reading) {
  Health& health = reading.health;
  reading.dtype = DType::kUnknown;
  reading.shape.reset();
  reading.flagged = false;
  health.known = 0;
  health.count = health.nan = health.neg_inf = health.pos_inf = 0;
  health.has_nan = health.has_neg_inf = health.has_pos_inf = false;
  if (vector.type == 0) return;
  if (mode == Mode::kCurtHealth) {
    reading.flagged = Slots(vector, 2, 2)[1] != 0;
    if (!reading.flagged) health.known = Health::kFlags;
  } else if (mode == Mode::kConciseHealth) {
    const Slots slots(vector, 5, 5);
    set_counts(health, slots.count(1), slots.count(2), slots.count(3), slots.count(4));
  } else if (mode == Mode::kFullHealth) {
    const Slots slots(vector, 11, 11);
    reading.dtype = slots.dtype(2);
    set_counts(health, slots.count(4), slots.count(5), slots.count(6), slots.count(7));
    read_signs(slots, 8, health);
  } else if (mode == Mode::kShape) {
    const Slots slots(vector, 4 + kShapeSlots, 4 + kShapeSlots);
    reading.dtype = slots.dtype(1);
    health.known = Health::kCount;
    health.count = slots.count(3);
    if (slots[2] <= kShapeSlots) reading.shape = slots.shape(4, slots.count(2));
  } else if (mode == Mode::kReduceInfNanThreeSlots) {
    const Slots slots(vector, 3, 3);
    health.known = Health::kFlags;
    std::tie(health.has_neg_inf, health.has_pos_inf, health.has_nan) =
        std::tuple(slots[0] != 0, slots[1] != 0, slots[2] != 0);
  }
}

}  // namespace whynan::tfdbg
