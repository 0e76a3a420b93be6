#include "whynan/inspect/v1_summary.h"

#include "whynan/blame/phrases.h"

namespace whynan::inspect {

Summary summary_of_nan_count(const tf::Tensor& vector) {
  const int64_t nan = tfdbg::read_nan_count(vector).health.nan;
  return {.has_inf_or_nan = nan > 0 ? std::optional(true) : std::nullopt,
          .has_nan = nan > 0,
          .nan = nan,
          .note = nan > 0 ? "infinities were not counted" : "no NaN; infinities were not counted"};
}

Summary summary_of_vector(const tf::Tensor& vector, const Bounds* bounds) {
  const tfdbg::Reading reading = tfdbg::read_v1_summary(vector);
  const Health& health = reading.health;
  Summary summary = summary_of(reading);
  if (health.known == 0) return {.dtype = summary.dtype, .shape = summary.shape, .note = "uninitialized"};
  const auto [below, above] = tfdbg::passed_bounds(health, bounds);
  if (!below && !above) return summary;
  summary.note = counted((below ? health.neg_inf : 0) + (above ? health.pos_inf : 0), "element") +
                 " beyond the summary's bounds";
  summary.negative = summary.zero = summary.positive = std::nullopt;
  summary.deviation.reset();
  if (below) summary.neg_inf.reset();
  if (above) summary.pos_inf.reset();
  if (summary.neg_inf > 0 || summary.pos_inf > 0) return summary;
  summary.has_inf.reset();
  if (!health.has_nan) summary.has_inf_or_nan.reset();
  return summary;
}

}  // namespace whynan::inspect
