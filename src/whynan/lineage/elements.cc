#include "whynan/lineage/elements.h"

#include <algorithm>
#include <cstring>

namespace whynan {
namespace {

template <class Bits, Bits kInfinity>
struct IeeeClassifier {
  ValueClass operator()(const char* element) const {
    constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1U;
    Bits bits;
    std::memcpy(&bits, element, sizeof bits);
    if ((bits & kMagnitude) < kInfinity) return kFinite;
    return (bits & kMagnitude) > kInfinity ? kNan : bits == kInfinity ? kPosInf : kNegInf;
  }
};

// Calls visit(position, class); the common types skip the conversion to double.
template <class Visit>
void walk_classes(const TensorView& view, ShapeView shape, Visit visit) {
  const auto with = [&](auto classify) {
    walk(view, shape, [&](size_t position, int64_t offset) {
      return visit(position, classify(static_cast<const char*>(view.data) + offset));
    });
  };
  switch (view.dtype) {
    case DType::kFloat32:
      return with(IeeeClassifier<uint32_t, 0x7f800000>{});
    case DType::kFloat16:
      return with(IeeeClassifier<uint16_t, 0x7c00>{});
    case DType::kBFloat16:
      return with(IeeeClassifier<uint16_t, 0x7f80>{});
    default:
      return with([&](const char* element) { return class_of(load_element(view.dtype, element)); });
  }
}

}  // namespace

Shape index_of(size_t position, ShapeView shape) {
  Shape index(shape.size());
  auto rest = static_cast<int64_t>(position);
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = rest % shape[axis];
    rest /= shape[axis];
  }
  return index;
}

double value_at(const TensorView& view, ShapeView shape, size_t position) {
  const Shape strides = strides_for(view, shape);
  const Shape index = index_of(position, shape);
  int64_t offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) offset += index[axis] * strides[axis];
  return load_at(view, offset);
}

std::vector<ValueClass> classes_of(const TensorView& view, ShapeView shape) {
  std::vector<ValueClass> classes(static_cast<size_t>(element_count(shape)));
  walk_classes(view, shape, [out = classes.data()](size_t position, ValueClass kind) {
    out[position] = kind;
    return true;
  });
  return classes;
}

std::optional<size_t> first_of(const TensorView& view, ValueClass kind) {
  std::optional<size_t> first;
  if (const DType part = info(view.dtype).part; part != view.dtype) {
    // As in Health, each part counts by itself.
    const Shape strides = strides_for(view, view.shape);
    const auto first_in = [&](int offset) {
      return first_of(TensorView{static_cast<const char*>(view.data) + offset, part, view.shape, strides},
                      kind);
    };
    first = first_in(0);
    const std::optional<size_t> imaginary = first_in(info(part).size);
    return !first || (imaginary && imaginary < first) ? imaginary : first;
  }
  walk_classes(view, view.shape, [&](size_t position, ValueClass found) {
    if (found == kind) first = position;
    return found != kind;
  });
  return first;
}

std::vector<double> values_of(const TensorView& view, ShapeView shape) {
  std::vector<double> values(static_cast<size_t>(element_count(shape)));
  walk(view, shape, [&](size_t position, int64_t offset) {
    values[position] = load_at(view, offset);
    return true;
  });
  return values;
}

}  // namespace whynan
