#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "whynan/base/error.h"

// The losses and gradient norms that a trainer has logged. Other scalars are passed over.
namespace whynan::logs {

struct Point {
  int64_t step = 0;
  double value = 0;
};

class Curves {
 public:
  // A step that goes back begins the curve again from there, as a run that was resumed does.
  // Throws Error past the limits.
  void add(const std::string& tag, Point point);

  std::map<std::string, std::vector<Point>> by_tag;

 private:
  size_t points_ = 0;
};

bool names_loss(std::string_view tag);
bool names_gradient_norm(std::string_view tag);
bool names_evaluation(std::string_view tag);

// The log_history of Hugging Face's trainer_state.json, which may hold bare NaN and Infinity. Throws Error.
Curves read_trainer_state(const std::filesystem::path& file);
// Adds the scalars of a TensorBoard file, up to the first damage. Throws Error past the limits.
std::optional<Damage> add_event_file(const std::filesystem::path& file, Curves& curves);

}  // namespace whynan::logs
