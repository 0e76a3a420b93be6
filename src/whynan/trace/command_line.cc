#include "whynan/trace/command_line.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "whynan/base/words.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

bool names_file(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

// The first word may be a mistake, such as TOKEN=abc.
bool names_program(const std::string& word) {
  if (word.find('/') != std::string::npos) return names_file(word);
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(search_path != nullptr ? search_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (names_file(fs::path(folder) / word)) return true;
  }
  return false;
}

bool has_script_ending(const std::string& word) {
  return is_one_of(fs::path(word).extension().native(), {".py", ".sh", ".onnx", ".ort"});
}

// Unlike an assignment, a URL or a line for a shell.
bool is_bare_path(const std::string& word) { return word.find_first_of("=:@?; \t\n") == std::string::npos; }

}  // namespace

std::vector<std::string> without_arguments(const std::vector<std::string>& command) {
  std::vector<std::string> kept(command.size());
  if (names_program(command.at(0))) kept[0] = fs::path(command[0]).filename();
  const auto script = std::find_if(command.begin() + 1, command.end(), [](const std::string& word) {
    return has_script_ending(word) && names_file(word);
  });
  if (script != command.end()) kept[script - command.begin()] = *script;
  return kept;
}

std::string command_text(const std::vector<std::string>& stored) {
  if (stored.empty()) return "";
  std::vector<std::string> shown;
  if (!stored[0].empty() && is_bare_path(stored[0])) shown.push_back(fs::path(stored[0]).filename());
  // The files may be gone by now, so this goes by the form: the script is the next word that was kept.
  const auto next =
      std::find_if(stored.begin() + 1, stored.end(), [](const std::string& word) { return !word.empty(); });
  if (next != stored.end() && has_script_ending(*next) && is_bare_path(*next) && !next->starts_with('-'))
    shown.push_back(*next);
  if (const size_t hidden = stored.size() - shown.size(); hidden > 0)
    shown.push_back(fmt::format("(+{} word{})", hidden, hidden == 1 ? "" : "s"));
  return fmt::format("{}", fmt::join(shown, " "));
}

}  // namespace whynan
