#include "whynan/formats/import/frames.h"

#include <algorithm>
#include <utility>

#include "whynan/base/words.h"

namespace whynan::tfdbg {
namespace {

constexpr size_t kMaxLibraryFrames = 32;
constexpr size_t kLongestLine = 400;

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// AutoGraph's translation of a function has no line that the user could open.
bool is_generated(std::string_view path) { return holds(path, "/__autograph_generated_"); }

std::string line_of(const SourceFile& file, int64_t number) {
  if (number < 1 || number > std::ssize(file.lines)) return "";
  return std::string(trimmed(file.lines[number - 1]).substr(0, kLongestLine));
}

bool is_gradient_function(const Frame& frame) {
  return Libraries::instance().has_role(LibraryRole::kDerivative, frame.file, frame.function);
}

Role role_of(const Frame& frame) {
  const Libraries& libraries = Libraries::instance();
  if (libraries.has_role(LibraryRole::kEngine, frame.file, frame.function)) return Role::kEngine;
  return libraries.has_role(LibraryRole::kOptimizer, frame.file, frame.function) ? Role::kOptimizer
                                                                                 : Role::kPlain;
}

}  // namespace

Frames::Frames(const V2Reader& reader) : reader_(&reader), found_(reader.stack_frames.size()) {
  for (uint32_t index = 0; index < reader.stack_frames.size(); ++index)
    by_id_[reader.stack_frames[index].id] = index;
  // The files may be another machine's. Its packages are installed where its frameworks are.
  for (const SourceFile& file : reader.source_files) {
    for (const std::string_view package : {"/tensorflow/python/", "/keras/src/", "/tf_keras/src/"}) {
      if (const size_t at = file.path.rfind(package); at != std::string::npos && at > 0)
        Libraries::instance().add_installation(file.path.substr(0, at));
    }
  }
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
  const Libraries& libraries = Libraries::instance();
  Stack stack;
  for (auto index = frames.rbegin(); index != frames.rend(); ++index) {
    const StackFrame& stored = reader_->stack_frames[*index];
    if (!has_file(*index)) continue;
    const SourceFile& file = reader_->source_files[stored.file_index];
    Frame frame{file.path, stored.line, stored.function, "",
                libraries.is_library(file.path) || is_generated(file.path)};
    if (stack.role == Role::kPlain) stack.role = role_of(frame);
    // The frames that record the op, or only pass it on, tell nobody anything.
    const bool is_plumbing =
        libraries.is_in_package(frame.file, "tensorflow") && !is_gradient_function(frame);
    if (is_plumbing || (frame.library && stack.frames.size() >= kMaxLibraryFrames)) continue;
    frame.source = line_of(file, stored.line);
    stack.frames.push_back(std::move(frame));
  }
  return stack;
}

bool Frames::has_file(uint32_t frame) const {
  const auto file = reader_->stack_frames[frame].file_index;
  return file >= 0 && file < std::ssize(reader_->source_files);
}

bool Frames::names_files(const FrameList& frames) const {
  return std::ranges::any_of(frames, [&](uint32_t index) { return has_file(index); });
}

bool Frames::runs_through(LibraryRole role, const FrameList& frames) const {
  return std::ranges::any_of(frames, [&](uint32_t index) {
    const StackFrame& stored = reader_->stack_frames[index];
    return has_file(index) && Libraries::instance().has_role(
                                  role, reader_->source_files[stored.file_index].path, stored.function);
  });
}

bool Frames::has_orphan_before(double time) const {
  for (size_t index = 0; index < found_.size(); ++index) {
    if (!found_[index] && reader_->stack_frames[index].wall_time < time) return true;
  }
  return false;
}

bool is_gradient_name(std::string_view node, bool adds_or_fills) {
  const bool is_in_scope =
      node.starts_with("gradients/") || node.starts_with("gradients_") || holds(node, "/gradients/");
  return holds(node, "gradient_tape/") || (is_in_scope && (adds_or_fills || holds(node, "_grad")));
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
