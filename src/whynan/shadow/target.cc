#include "whynan/shadow/target.h"

#include <algorithm>
#include <limits>

#include "whynan/base/thresholds.h"

namespace whynan::shadow {
namespace {

// Of the outcomes that could tell: where nearly all are false, of the true ones.
double share_changed(const Difference& difference, DType dtype) {
  if (difference.unequal < threshold::kLeastOutcomes) return 0;
  const double mean = difference.reference_mean;
  const double telling = dtype == DType::kBool ? std::min(mean, 1 - mean) : 1;
  const auto changed = static_cast<double>(difference.unequal);
  return changed / std::max(telling * static_cast<double>(difference.count), changed);
}

}  // namespace

std::optional<Difference> compare(const HostValues& values, const HostValues& reference, const Part& part) {
  if (values.data == nullptr || reference.data == nullptr) return std::nullopt;
  const auto view = [&](const HostValues& of, Shape& strides) {
    const int64_t size = info(of.dtype).size;
    for (int64_t& stride : strides) stride *= size;
    return TensorView{static_cast<const char*>(of.data) + part.offset * size, of.dtype, part.shape, strides};
  };
  Shape strides = part.strides;
  Shape reference_strides = part.strides;
  return difference(view(values, strides), view(reference, reference_strides));
}

double Target::error_in(const Difference& difference) const {
  if (sink == RoundingSink::kOutcome) return share_changed(difference, value->dtype);
  const bool ranks = sink == RoundingSink::kRanking;
  if (ranks && difference.count < threshold::kLeastOutcomes) return 0;
  const double size = ranks ? difference.reference_spread : difference.reference_size;
  // Values that are truly all alike have no order to lose.
  if (ranks && size * threshold::kAllRounding < difference.reference_size) return 0;
  return difference.error / std::max({size, floor, std::numeric_limits<double>::min()});
}

bool Target::is_spoilt(const Difference& difference) const {
  // The loss is judged at every step, and wanders once the weights have a history.
  if (sink == RoundingSink::kLoss && value->node->follows_update)
    return error_in(difference) > threshold::kFarApart;
  return error_in(difference) > (sink == RoundingSink::kOutcome    ? threshold::kSpoiltOutcomes
                                 : sink == RoundingSink::kGradient ? threshold::kSpoiltGradient
                                                                   : threshold::kSpoiltResult);
}

}  // namespace whynan::shadow
