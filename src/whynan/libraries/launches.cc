#include "whynan/libraries/launches.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <re2/re2.h>

#include <algorithm>
#include <fstream>
#include <span>

#include "whynan/base/words.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr size_t kMaxScriptBytes = 1 << 16;

std::string name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool matches(const Words& patterns, const std::string& path) {
  const std::string name = name_of(path);
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return fnmatch(pattern.c_str(), name.c_str(), 0) == 0; });
}

// As a shell would split it, without expanding anything.
std::vector<Words> commands_in(const std::string& text) {
  static const RE2 kToken(R"((?s)[ \t]+|\\\n|#[^\n]*|([;&|()`\n])|((?:[^ \t\n;&|()`'"]|'[^']*'|"[^"]*")+)|.)",
                          RE2::Latin1);
  std::vector<Words> commands(1);
  re2::StringPiece rest(text);
  for (std::string end, word; RE2::Consume(&rest, kToken, &end, &word);) {
    if (!end.empty()) commands.emplace_back();
    if (word.size() > 1 && (word[0] == '"' || word[0] == '\'') && word.back() == word[0])
      word = word.substr(1, word.size() - 2);
    if (!word.empty()) commands.back().push_back(word);
  }
  return commands;
}

// Empty for a file that is no script.
std::string script_in(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return "";
  std::string text(kMaxScriptBytes, '\0');
  std::ifstream file(path);
  text.resize(static_cast<size_t>(file.read(text.data(), std::ssize(text)).gcount()));
  return text.find('\0') == std::string::npos ? text : "";
}

// Each launcher has options of its own, so any name among its arguments may be that of the program.
bool runs_python(const Libraries& libraries, const LibraryEntry& launcher,
                 std::span<const std::string> arguments, const fs::path& folder) {
  std::string text = fmt::format("{}", fmt::join(arguments, " "));
  for (const std::string& argument : arguments) {
    if (!matches(launcher.files, argument)) continue;
    for (const Words& command : commands_in(script_in(folder / argument)))
      text += fmt::format(" {}", fmt::join(command, " "));
  }
  if (text.find("whynan run ") != std::string::npos) return false;  // which gives a verdict of its own
  static const RE2 kName(R"(([\w./+-]+))", RE2::Latin1);
  const std::vector<LibraryEntry> pythons = libraries.entries_of(LibraryRole::kPython);
  re2::StringPiece rest(text);
  for (std::string name; RE2::FindAndConsume(&rest, kName, &name);) {
    if (std::ranges::any_of(pythons, [&](const LibraryEntry& entry) { return matches(entry.names, name); }))
      return true;
  }
  return false;
}

// `launcher` may have a subcommand, as in "docker run".
bool starts(std::span<const std::string> words, const std::string& launcher) {
  const size_t space = launcher.find(' ');
  return matches({launcher.substr(0, space)}, words[0]) &&
         (space == std::string::npos || std::ranges::count(words, launcher.substr(space + 1)) > 0);
}

bool runs_its_arguments(const std::string& word) {
  return is_one_of(name_of(word),
                   {"sh", "bash", "dash", "zsh", "env", "exec", "sudo", "nohup", "nice", "time", "timeout",
                    "xargs", "sshpass", "if", "then", "else", "do", "!", "{"});
}

}  // namespace

std::string gap_in_command(const Libraries& libraries, const Words& words, const fs::path& folder) {
  const std::vector<LibraryEntry> launchers = libraries.entries_of(LibraryRole::kLauncher);
  bool is_wrapped = false;
  for (std::span rest(words); !rest.empty(); rest = rest.subspan(1)) {
    const std::string& word = rest[0];
    for (const LibraryEntry& entry : launchers) {
      if (std::ranges::any_of(entry.names, [&](const std::string& name) { return starts(rest, name); }) &&
          runs_python(libraries, entry, rest.subspan(1), folder)) {
        return fmt::format("the Python that {} runs elsewhere; put `whynan run` into that command",
                           name_of(word));
      }
    }
    for (const Words& inner : is_wrapped ? commands_in(word) : std::vector<Words>()) {
      if (inner.size() < 2) continue;
      if (std::string gap = gap_in_command(libraries, inner, folder); !gap.empty()) return gap;
    }
    is_wrapped = is_wrapped || runs_its_arguments(word);
    if (!is_wrapped && word.find('=') == std::string::npos) break;
  }
  return "";
}

}  // namespace whynan
