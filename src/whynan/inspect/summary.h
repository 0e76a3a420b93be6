#pragma once

#include "whynan/formats/tfdbg/summary_vectors.h"

namespace whynan::inspect {

// What a record says of its tensor. What it does not say is absent.
struct Summary {
  std::string_view dtype;
  std::optional<Shape> shape;
  std::optional<bool> has_inf_or_nan, has_nan, has_inf;
  std::optional<int64_t> count, nan, neg_inf, pos_inf, negative, zero, positive;
  std::optional<double> largest, min, max, mean, deviation;  // of the finite values
  std::string note;                                          // why something is absent
};

Summary summary_of(const tfdbg::Reading& reading);
// From its elements.
Summary summary_of(const tf::Tensor& tensor);

// "float32[2, 3]", with ? for what is unknown.
std::string type_text(const Summary& summary);
// One line, which starts with the non-finite values, or with "finite", or with "unknown".
std::string health_pill(const Summary& summary);

}  // namespace whynan::inspect
