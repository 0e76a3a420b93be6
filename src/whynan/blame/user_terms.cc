#include "whynan/blame/user_terms.h"

#include <algorithm>

#include "whynan/blame/phrases.h"
#include "whynan/libraries/libraries.h"

namespace whynan {
namespace {

// A trace does not say where its packages were installed, so the path has to. No verdict turns on this.
bool is_of_framework(const Frame& frame) {
  static const std::vector<LibraryEntry> frameworks =
      Libraries::instance().entries_of(LibraryRole::kFramework);
  const size_t installation = frame.file.rfind("-packages/");
  const size_t from = installation == std::string::npos ? 0 : installation;
  return std::ranges::any_of(frameworks, [&](const LibraryEntry& entry) {
    return std::ranges::any_of(entry.packages, [&](const std::string& package) {
      const size_t at = frame.file.find("/" + package + "/", from);
      return installation == std::string::npos ? at != std::string::npos : at == frame.file.find('/', from);
    });
  });
}

}  // namespace

std::optional<int64_t> chart_step_of(const Journal& journal, std::optional<int64_t> step) {
  if (!step) return std::nullopt;
  const auto found = std::find_if(journal.chart_steps.rbegin(), journal.chart_steps.rend(),
                                  [&](const ChartStep& chart) { return chart.step <= *step; });
  if (found == journal.chart_steps.rend()) return std::nullopt;
  // Unsigned, since a damaged trace may hold any numbers.
  const auto bits = [](int64_t number) { return static_cast<uint64_t>(number); };
  return static_cast<int64_t>(bits(found->shown) + bits(*step) - bits(found->step));
}

int64_t shown_step(const Journal& journal, int64_t step) {
  return chart_step_of(journal, step).value_or(step);
}

const Frame* model_frame(const Stack& stack) {
  const Frame* model = nullptr;
  for (const Frame& frame : stack.frames) {
    if (!frame.library) break;
    if (is_of_framework(frame)) continue;
    if (model == nullptr && !frame.source.empty()) model = &frame;
    if (model != nullptr && (frame.function == "forward" || frame.function == "call")) return model;
  }
  return stack.user_frame();
}

std::string model_place(const Stack& stack) {
  const Frame* frame = model_frame(stack);
  return frame != nullptr ? place(frame->file, frame->line) : place(stack);
}

}  // namespace whynan
