#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "whynan/blame/report.h"

// What the JSON report and the HTML page's data are made of.
namespace whynan::json {

using Json = nlohmann::ordered_json;

inline Json strict(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

template <class T, class Convert = std::identity>
Json or_null(const std::optional<T>& value, Convert convert = {}) {
  return value ? Json(convert(*value)) : Json();
}

template <class T, class Convert>
Json list(const std::vector<T>& items, Convert convert) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(convert(item));
  return array;
}

Json of_module_error(const ModuleError& module);
Json of_report(const Report& report);
Json of_tensors(const TensorTable& table);
Json of_post_mortem(const PostMortem& story);
Json of_precision(const PrecisionAdvice& advice);

}  // namespace whynan::json
