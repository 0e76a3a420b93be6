#include "whynan/formats/import/frames.h"

#include <algorithm>
#include <utility>

#include "whynan/base/words.h"

namespace whynan::tfdbg {
namespace {

constexpr size_t kMaxLibraryFrames = 32;
constexpr size_t kLongestLine = 400;

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool is_library(std::string_view path) {
  return holds(path, "site-packages/") || holds(path, "dist-packages/") || holds(path, "/lib/python3") ||
         holds(path, "<frozen ") || holds(path, "/__autograph_generated_");
}

std::string line_of(const SourceFile& file, int64_t number) {
  if (number < 1 || number > std::ssize(file.lines)) return "";
  return std::string(trimmed(file.lines[number - 1]).substr(0, kLongestLine));
}

bool is_gradient_function(const Frame& frame) {
  return frame.library && frame.function.starts_with('_') && frame.function.size() > 5 &&
         (frame.function.ends_with("Grad") || frame.function.ends_with("GradV2"));
}

Role role_of(const Frame& frame) {
  if (!frame.library) return Role::kPlain;
  if (frame.function == "imperative_grad" || frame.function == "_GradientsHelper") return Role::kEngine;
  if (frame.function == "apply_gradients" || (frame.function == "apply" && holds(frame.file, "optimizer")))
    return Role::kOptimizer;
  return Role::kPlain;
}

}  // namespace

Frames::Frames(const V2Reader& reader) : reader_(&reader), found_(reader.stack_frames.size()) {
  for (uint32_t index = 0; index < reader.stack_frames.size(); ++index)
    by_id_[reader.stack_frames[index].id] = index;
}

FrameList Frames::find(const std::vector<std::string_view>& ids) {
  FrameList frames;
  for (const std::string_view id : ids) {
    if (const auto known = by_id_.find(id); known != by_id_.end())
      found_[frames.emplace_back(known->second)] = true;
  }
  return frames;
}

Stack Frames::stack(const FrameList& frames) const {
  Stack stack;
  for (auto index = frames.rbegin(); index != frames.rend(); ++index) {
    const StackFrame& stored = reader_->stack_frames[*index];
    if (stored.file_index < 0 || stored.file_index >= std::ssize(reader_->source_files)) continue;
    const SourceFile& file = reader_->source_files[stored.file_index];
    Frame frame{file.path, stored.line, stored.function, "", is_library(file.path)};
    if (stack.role == Role::kPlain) stack.role = role_of(frame);
    // The frames that record the op, or only pass it on, tell nobody anything.
    const bool is_plumbing =
        frame.library && holds(frame.file, "-packages/tensorflow/") && !is_gradient_function(frame);
    if (is_plumbing || (frame.library && stack.frames.size() >= kMaxLibraryFrames)) continue;
    frame.source = line_of(file, stored.line);
    stack.frames.push_back(std::move(frame));
  }
  return stack;
}

bool Frames::has_orphan_before(double time) const {
  for (size_t index = 0; index < found_.size(); ++index) {
    if (!found_[index] && reader_->stack_frames[index].wall_time < time) return true;
  }
  return false;
}

bool is_gradient_name(std::string_view node) {
  return holds(node, "gradient_tape/") || node.starts_with("gradients/") || node.starts_with("gradients_") ||
         holds(node, "/gradients/");
}

std::string_view differentiated_node(std::string_view node) {
  const size_t scope = node.find("gradients");
  const size_t start = scope == std::string_view::npos ? scope : node.find('/', scope);
  const size_t end = node.rfind("_grad/");
  return start < end && end != std::string_view::npos ? node.substr(start + 1, end - start - 1) : "";
}

std::string differentiated_type(const Stack& stack) {
  const auto frame = std::find_if(stack.frames.rbegin(), stack.frames.rend(), is_gradient_function);
  return frame == stack.frames.rend() ? "" : frame->function.substr(1, frame->function.rfind("Grad") - 1);
}

}  // namespace whynan::tfdbg
