#include "whynan/libraries/launches.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <re2/re2.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <span>
#include <utility>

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
  static const RE2 kToken(
      R"((?s)[ \t]+|\\\n|#[^\n]*|\d*[<>]&[\d-]|([;&|()`\n])|((?:[^ \t\n;&|()`'"]|'[^']*'|"[^"]*")+)|.)",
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

using Span = std::span<const std::string>;

bool has_own_run(const LibraryEntry& launcher, Span arguments, const fs::path& folder) {
  std::string text = fmt::format("{}", fmt::join(arguments, " "));
  for (const std::string& argument : arguments) {
    if (!matches(launcher.files, argument)) continue;
    for (const Words& command : commands_in(script_in(folder / argument)))
      text += fmt::format(" {}", fmt::join(command, " "));
  }
  return text.find("whynan run ") != std::string::npos;
}

bool is_option(const std::string& word) { return word.starts_with('-'); }
bool is_number(const std::string& word) { return !word.empty() && word[0] >= '0' && word[0] <= '9'; }

// Git, rsync and scp work through ssh, so its options are read exactly. Nothing if a shell reads its input.
std::optional<std::vector<Words>> commands_of_ssh(Span rest) {
  constexpr std::string_view kWithValue = "BbcDEeFIiJLlmOoPpQRSWw";
  constexpr std::string_view kWithNoShell = "GNOQsVW";
  for (bool has_host = false; !rest.empty(); rest = rest.subspan(1)) {
    const std::string& word = rest[0];
    if (!is_option(word)) {
      if (std::exchange(has_host, true)) return commands_in(fmt::format("{}", fmt::join(rest, " ")));
      continue;
    }
    const size_t last = word.find_first_of(kWithValue);
    if (const size_t found = word.find_first_of(kWithNoShell); found != std::string::npos && found <= last)
      return std::vector<Words>();
    if (last == word.size() - 1 && rest.size() > 1) rest = rest.subspan(1);
  }
  return std::nullopt;
}

// What a launcher runs, or nothing if its arguments do not show that, as with an image's entry point.
std::optional<std::vector<Words>> commands_of(const std::string& launcher, Span rest) {
  if (launcher == "ssh") return commands_of_ssh(rest);
  if (!rest.empty() && rest.size() <= 2 && is_one_of(rest.back(), {"--help", "--version", "-V"}) &&
      (rest.size() == 1 || launcher.ends_with(' ' + rest[0])))
    return std::vector<Words>();
  if (launcher != "srun" && !launcher.ends_with(" exec")) return std::nullopt;
  // An option's value may be taken for the program, which errs towards a gap.
  for (int before = launcher == "srun" ? 0 : 2; !rest.empty(); rest = rest.subspan(1)) {
    if (is_option(rest[0]) || (before == 0 && is_number(rest[0]))) continue;
    if (before-- == 0) return std::vector<Words>{Words(rest.begin(), rest.end())};
  }
  return std::nullopt;
}

bool computes_nothing(const Libraries& libraries, const Words& command) {
  if (command.empty()) return true;
  for (const std::string& word : command) {
    if (word.find("$(") != std::string::npos || word.find('`') != std::string::npos) return false;
  }
  return std::ranges::any_of(libraries.entries_of(LibraryRole::kUtility),
                             [&](const LibraryEntry& entry) { return matches(entry.names, command[0]); });
}

bool runs_a_program(const Libraries& libraries, const std::string& launcher, Span arguments) {
  const std::optional<std::vector<Words>> commands = commands_of(launcher, arguments);
  return !commands ||
         !std::ranges::all_of(*commands, [&](const Words& one) { return computes_nothing(libraries, one); });
}

// `launcher` may have a subcommand, as in "docker run".
bool starts(Span words, const std::string& launcher) {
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
  bool follows_option = false;
  for (std::span rest(words); !rest.empty(); rest = rest.subspan(1)) {
    const std::string& word = rest[0];
    for (const LibraryEntry& entry : launchers) {
      const auto runs = [&](const std::string& name) {
        return starts(rest, name) && runs_a_program(libraries, name, rest.subspan(1));
      };
      if (std::ranges::any_of(entry.names, runs) && !has_own_run(entry, rest.subspan(1), folder))
        return fmt::format("what {} runs elsewhere; put `whynan run` into that command", name_of(word));
    }
    for (const Words& inner : is_wrapped ? commands_in(word) : std::vector<Words>()) {
      if (inner.empty() || inner[0] == word) continue;
      if (std::string gap = gap_in_command(libraries, inner, folder); !gap.empty()) return gap;
    }
    // Any other word is the program, as `apt` is in "sudo apt install ssh".
    const bool is_of_wrapper = is_wrapped && (follows_option || is_option(word) || is_number(word));
    if (!runs_its_arguments(word) && !is_of_wrapper && word.find('=') == std::string::npos) break;
    is_wrapped = is_wrapped || runs_its_arguments(word);
    follows_option = is_option(word);
  }
  return "";
}

}  // namespace whynan
