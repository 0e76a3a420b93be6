#include "whynan/formats/logs/logs.h"

#include <fmt/core.h>

#include "whynan/base/words.h"
#include "whynan/formats/tensorboard/event_file.h"

namespace whynan::logs {
namespace {

constexpr size_t kMaxCurves = 10'000;
constexpr size_t kMaxPoints = 10'000'000;
constexpr size_t kMaxTagBytes = 256;
constexpr int64_t kMaxStep = int64_t{1} << 53U;

// TensorFlow 2 writes a scalar as a tensor.
std::optional<double> scalar_of(const tf::SummaryValue& value) {
  if (value.simple_value) return *value.simple_value;
  if (!value.tensor || !value.tensor->has_numbers() || !value.tensor->shape.empty()) return {};
  const TensorView view = value.tensor->view();
  if (info(view.dtype).part != view.dtype) return {};
  return load_element(view.dtype, static_cast<const std::byte*>(view.data));
}

}  // namespace

void Curves::add(const std::string& tag, Point point) {
  if (tag.size() > kMaxTagBytes || point.step < 0 || point.step > kMaxStep) return;
  if (!names_loss(tag) && !names_gradient_norm(tag)) return;
  if (points_ == kMaxPoints || (by_tag.size() == kMaxCurves && !by_tag.contains(tag)))
    throw Error(
        fmt::format("the logs are past the limit of {} curves, or {} points", kMaxCurves, kMaxPoints));
  ++points_;
  std::vector<Point>& curve = by_tag[tag];
  if (!curve.empty() && curve.back().step > point.step) {
    while (!curve.empty() && curve.back().step >= point.step) curve.pop_back();
  }
  curve.push_back(point);
}

bool names_loss(std::string_view tag) {
  return mentions(snake_case(tag), {"loss", "nll"}) && !mentions(tag, {"scale", "scaler", "weight", "best"});
}

bool names_gradient_norm(std::string_view tag) {
  return mentions(tag, {"gnorm", "gradnorm"}) ||
         (mentions(tag, {"grad", "grads", "gradient"}) && mentions(tag, {"norm"}));
}

bool names_evaluation(std::string_view tag) {
  return mentions(tag, {"eval", "evaluation", "val", "valid", "validation", "test", "dev"});
}

std::optional<Damage> add_event_file(const std::filesystem::path& file, Curves& curves) {
  // Keras gives both losses one tag, and tells them apart by the folder.
  const std::string folder = file.parent_path().filename();
  const std::string prefix = names_evaluation(folder) ? folder + "/" : "";
  return summary::read_events(file, [&](const tf::Event& event, const std::vector<tf::SummaryValue>& values) {
    for (const tf::SummaryValue& value : values) {
      if (const std::optional<double> scalar = scalar_of(value))
        curves.add(prefix + value.tag, {event.step, *scalar});
    }
  });
}

}  // namespace whynan::logs
