#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>

#include "whynan/libraries/libraries.h"
#include "whynan/record/filters.h"
#include "whynan/trace/records.h"

namespace whynan {

// Those that whynan gives advice for.
inline constexpr std::array kNarrowerTypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3FN};

// What a flag of `whynan run`, an argument of `whynan.watch` and a key of [tool.whynan] can each set.
struct Settings {
  Level level = Level::kOps;
  std::optional<int64_t> max_trace_bytes;
  bool stop_on_fault = false;
  DType as = DType::kUnknown;  // rank modules by the error that they would cause in this type
  Filters filters;
  std::vector<LibraryEntry> libraries;           // only from the file
  std::map<std::string, std::string> variables;  // that take all these to a child
};

struct SettingKey {
  enum Type : uint8_t { kWord, kWordOrNumber, kSwitch, kWords, kWordsOrNumbers, kLibraries };

  std::string_view name;
  Type type;
  const char* variable;                                    // that takes it to the processes of a run
  void (*set)(Settings& settings, std::string_view text);  // throws Error, with only the cause
};
extern const std::array<SettingKey, 8> kSettingKeys;

// Throws Error, with only the cause, if there is none.
const SettingKey& setting_key(std::string_view name);

// Settings as text, by the key's name. A list has commas between its items; a switch is "true" or "false".
using Choices = std::map<std::string, std::string, std::less<>>;

// Throws Error, with only the cause.
void check_choice(std::string_view name, std::string_view text);
Settings settings_from(const Choices& choices);

// Those of [tool.whynan] in the pyproject.toml of `folder`, or else of the nearest folder above it.
// Throws Error.
Choices choices_of_project(const std::filesystem::path& folder);

void pass_to_children(const Choices& choices);
Choices choices_of_parent(const std::map<std::string, std::string, std::less<>>& environment);

// Bytes, from such as "500MB", "1.5G" or "0". The units are powers of 1024. Throws Error.
int64_t parse_size(std::string_view text);

}  // namespace whynan
