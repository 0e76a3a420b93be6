#pragma once

#include "whynan/blame/report.h"

namespace whynan {

// How far one tensor is from its counterpart.
struct TensorDifference {
  double largest_absolute = 0;
  double largest_relative = 0;
  // Where each is, if the elements were compared and some differ.
  std::optional<Shape> absolute_index;
  std::optional<Shape> relative_index;
};

// A tensor of a weight file, or the outputs of one site of a run.
struct TensorRow {
  std::string file;  // the weight file, or FILE:LINE of the site
  std::string name;  // its key, or the module path
  std::string op;    // of the site
  std::string type;  // a DType's name, or a quantised format's
  std::optional<Shape> shape;
  std::optional<int64_t> step;
  Health health;
  std::optional<Histogram> histogram;
  std::optional<TensorDifference> difference;
  Severity severity = Severity::kNone;
  std::string note;  // what is wrong with it, in a few words
};

struct TensorTable {
  std::vector<TensorRow> rows;  // the problems first
};

}  // namespace whynan
