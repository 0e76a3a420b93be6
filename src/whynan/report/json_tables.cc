#include "whynan/analysis/precision/precision.h"
#include "whynan/analysis/tensor_table.h"
#include "whynan/report/json_values.h"

namespace whynan::json {
namespace {

Json of_health(const Health& health) {
  const auto if_known = [&](uint32_t fields, const Json& value) {
    return health.knows(fields) ? value : Json();
  };
  return {{"count", if_known(Health::kCount, health.count)},
          {"nan", if_known(Health::kNonFiniteCounts, health.nan)},
          {"neg_inf", if_known(Health::kNonFiniteCounts, health.neg_inf)},
          {"pos_inf", if_known(Health::kNonFiniteCounts, health.pos_inf)},
          {"negative", if_known(Health::kSignCounts, health.negative)},
          {"zero", if_known(Health::kSignCounts, health.zero)},
          {"positive", if_known(Health::kSignCounts, health.positive)},
          {"subnormal", if_known(Health::kSubnormal, health.subnormal)},
          {"largest", if_known(Health::kLargest, strict(health.largest))},
          {"min", if_known(Health::kRange, strict(health.min))},
          {"max", if_known(Health::kRange, strict(health.max))},
          {"mean", if_known(Health::kMoments, strict(health.mean))},
          {"variance", if_known(Health::kMoments, strict(health.variance()))}};
}

Json of_difference(const TensorDifference& difference) {
  return {{"absolute", strict(difference.largest_absolute)},
          {"relative", strict(difference.largest_relative)},
          {"absolute_index", or_null(difference.absolute_index)},
          {"relative_index", or_null(difference.relative_index)}};
}

Json of_row(const TensorRow& row) {
  return {{"name", row.name},
          {"file", row.file},
          {"op", row.op},
          {"dtype", row.type},
          {"shape", or_null(row.shape)},
          {"step", or_null(row.step)},
          {"severity", name_of(row.severity)},
          {"note", row.note},
          {"health", of_health(row.health)},
          {"difference", or_null(row.difference, of_difference)}};
}

Json of_fit(const Fit& fit) {
  return {{"name", fit.name},
          {"largest", strict(fit.largest)},
          {"headroom", strict(fit.headroom)},
          {"overflowing", or_null(fit.overflowing)},
          {"flushed", or_null(fit.flushed)},
          {"elements", fit.elements},
          {"phase", name_of(fit.phase)},
          {"inherited", fit.inherited}};
}

}  // namespace

Json of_tensors(const TensorTable& table) { return list(table.rows, of_row); }

Json of_precision(const PrecisionAdvice& advice) {
  return {{"dtype", info(advice.target).name},
          {"keep", advice.keep},
          {"keep_backward", advice.keep_backward},
          {"ranking", or_null(advice.ranking,
                              [](const ErrorRanking& ranking) -> Json {
                                return {{"result", ranking.result},
                                        {"error", strict(ranking.error)},
                                        {"modules", list(ranking.modules, of_module_error)},
                                        {"kept", ranking.kept},
                                        {"error_after", strict(ranking.error_after)}};
                              })},
          {"fits", list(advice.fits, of_fit)}};
}

}  // namespace whynan::json
