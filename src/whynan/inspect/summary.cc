#include "whynan/inspect/summary.h"

#include <fmt/format.h>

#include <cmath>

#include "whynan/blame/phrases.h"
#include "whynan/formats/import/dump_journal.h"

namespace whynan::inspect {
namespace {

void rule_out_non_finite(Summary& summary) {
  summary.has_inf_or_nan = summary.has_nan = summary.has_inf = false;
  summary.nan = summary.neg_inf = summary.pos_inf = 0;
}

void read_non_finite(const Health& health, Summary& summary) {
  summary.has_inf_or_nan = health.has_non_finite();
  summary.has_nan = health.has_nan;
  summary.has_inf = health.has_neg_inf || health.has_pos_inf;
  const auto count = [&](bool is_there, int64_t counted) {
    return !is_there ? 0 : health.knows(Health::kNonFiniteCounts) ? std::optional(counted) : std::nullopt;
  };
  summary.nan = count(health.has_nan, health.nan);
  summary.neg_inf = count(health.has_neg_inf, health.neg_inf);
  summary.pos_inf = count(health.has_pos_inf, health.pos_inf);
}

void read_finite(const Health& health, Summary& summary) {
  if (health.knows(Health::kSignCounts)) {
    summary.negative = health.negative;
    summary.zero = health.zero;
    summary.positive = health.positive;
  }
  if (health.knows(Health::kRange) ? health.min > health.max : summary.count == 0) return;
  if (health.knows(Health::kLargest)) summary.largest = health.largest;
  if (health.knows(Health::kRange)) std::tie(summary.min, summary.max) = std::pair(health.min, health.max);
  if (health.knows(Health::kMoments))
    std::tie(summary.mean, summary.deviation) = std::pair(health.mean, std::sqrt(health.variance()));
}

std::string verdict_of(const Summary& summary) {
  if (!summary.has_inf_or_nan) return "unknown";
  if (!*summary.has_inf_or_nan) return "finite";
  std::vector<std::string> kinds;
  const auto add = [&](std::string_view kind, std::optional<int64_t> count, std::optional<bool> is_there) {
    if (count > 0) kinds.push_back(fmt::format("{}×{}", kind, grouped(*count)));
    if (!count && is_there == true) kinds.emplace_back(kind);
  };
  add("NaN", summary.nan, summary.has_nan);
  if (!summary.neg_inf && !summary.pos_inf) {
    add("inf", std::nullopt, summary.has_inf);
  } else {
    add("-inf", summary.neg_inf, summary.has_inf);
    add("+inf", summary.pos_inf, summary.has_inf);
  }
  return kinds.empty() ? "NaN or inf" : fmt::format("{}", fmt::join(kinds, " "));
}

}  // namespace

Summary summary_of(const tfdbg::Reading& reading) {
  const Health& health = reading.health;
  Summary summary{.shape = reading.shape};
  if (reading.dtype != DType::kUnknown) summary.dtype = info(reading.dtype).name;
  if (health.knows(Health::kCount)) summary.count = health.count;
  if (reading.flagged) {
    summary.has_inf_or_nan = true;
  } else if (health.knows(Health::kFlags)) {
    read_non_finite(health, summary);
  } else if (info(reading.dtype).kind != DTypeKind::kUnknown && !is_inexact(reading.dtype)) {
    rule_out_non_finite(summary);
  }
  read_finite(health, summary);
  return summary;
}

Summary summary_of(const tf::Tensor& tensor) {
  Summary summary = summary_of(tfdbg::Observation::of_tensor(tensor).reading);
  if (tensor.type == tf::kString) {
    summary.dtype = "string";
    rule_out_non_finite(summary);
  }
  if (summary.dtype.empty()) {
    summary.note = tensor.type == 0 ? "not stored" : "not a tensor of numbers or strings";
  } else if (!tensor.initialized) {
    summary = {.dtype = summary.dtype, .shape = tensor.shape, .note = "uninitialized"};
  }
  return summary;
}

std::string type_text(const Summary& summary) {
  const std::string_view dtype = summary.dtype.empty() ? "?" : summary.dtype;
  if (summary.shape) return fmt::format("{}[{}]", dtype, fmt::join(*summary.shape, ", "));
  return summary.count ? fmt::format("{}({})", dtype, counted(*summary.count, "element"))
                       : std::string(dtype);
}

std::string health_pill(const Summary& summary) {
  std::string pill = verdict_of(summary);
  std::string signs;
  for (const auto& [name, count] :
       {std::pair("neg", summary.negative), {"zero", summary.zero}, {"pos", summary.positive}}) {
    if (count > 0) signs += fmt::format(" {}×{}", name, grouped(*count));
  }
  if (!signs.empty()) pill += " |" + signs;
  if (summary.min && summary.max) {
    pill += " | " + number(*summary.min);
    if (summary.max != summary.min) pill += " to " + number(*summary.max);
  } else if (summary.largest) {
    pill += " | largest " + number(*summary.largest);
  }
  if (summary.mean && summary.deviation && summary.min != summary.max)
    pill += fmt::format(", mean {} ± {}", number(*summary.mean), number(*summary.deviation));
  return summary.note.empty() ? pill : fmt::format("{} ({})", pill, summary.note);
}

}  // namespace whynan::inspect
