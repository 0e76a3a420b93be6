#include "whynan/record/settings.h"

#include <fmt/core.h>
#include <re2/re2.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "whynan/base/error.h"

namespace whynan {
namespace {

Level parse_level(std::string_view text) {
  if (text == "sentinel") return Level::kSentinel;
  if (text == "ops") return Level::kOps;
  if (text == "full") return Level::kFull;
  if (text == "shadow") return Level::kShadow;
  throw Error(fmt::format("'{:.80}' is not sentinel, ops, full or shadow", text));
}

DType parse_narrower_type(std::string_view text) {
  const DType dtype = dtype_named(text).value_or(DType::kUnknown);
  if (std::ranges::count(kNarrowerTypes, dtype) > 0) return dtype;
  throw Error(fmt::format("'{:.80}' is not float16, bfloat16 or float8_e4m3fn", text));
}

}  // namespace

const std::array<SettingKey, 8> kSettingKeys = {{
    {"level", SettingKey::kWord, "WHYNAN_LEVEL",
     [](Settings& settings, std::string_view text) { settings.level = parse_level(text); }},
    {"as", SettingKey::kWord, "WHYNAN_AS",
     [](Settings& settings, std::string_view text) { settings.as = parse_narrower_type(text); }},
    {"max-trace-size", SettingKey::kWordOrNumber, "WHYNAN_MAX_TRACE_SIZE",
     [](Settings& settings, std::string_view text) { settings.max_trace_bytes = parse_size(text); }},
    {"stop-on-fault", SettingKey::kSwitch, "WHYNAN_STOP_ON_FAULT",
     [](Settings& settings, std::string_view text) { settings.stop_on_fault = text == "true"; }},
    {"steps", SettingKey::kWordsOrNumbers, "WHYNAN_STEPS",
     [](Settings& settings, std::string_view text) { settings.filters.steps = StepSet(text); }},
    {"modules", SettingKey::kWords, "WHYNAN_MODULES",
     [](Settings& settings, std::string_view text) { settings.filters.modules = split_list(text); }},
    {"skip-modules", SettingKey::kWords, "WHYNAN_SKIP_MODULES",
     [](Settings& settings, std::string_view text) { settings.filters.skip_modules = split_list(text); }},
    {"libraries", SettingKey::kLibraries, "WHYNAN_LIBRARIES",
     [](Settings& settings, std::string_view text) { settings.libraries = parse_library_entries(text); }},
}};

const SettingKey& setting_key(std::string_view name) {
  std::string names;
  for (const SettingKey& key : kSettingKeys) {
    if (key.name == name) return key;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", key.name);
  }
  throw Error("no such key; the keys are " + names);
}

void check_choice(std::string_view name, std::string_view text) {
  constexpr size_t kMaxBytes = size_t{64} << 10U;  // Linux refuses a variable of twice that
  if (text.size() > kMaxBytes) throw Error("it is longer than 64 KiB");
  if (text.find('\0') != std::string_view::npos) throw Error("it holds a null character");
  Settings scratch;
  setting_key(name).set(scratch, text);
}

Settings settings_from(const Choices& choices) {
  Settings settings;
  for (const auto& [name, text] : choices) {
    setting_key(name).set(settings, text);
    settings.variables.emplace(setting_key(name).variable, text);
  }
  return settings;
}

void pass_to_children(const Choices& choices) {
  for (const SettingKey& key : kSettingKeys) {
    const auto choice = choices.find(key.name);
    choice == choices.end() ? unsetenv(key.variable) : setenv(key.variable, choice->second.c_str(), 1);
  }
}

Choices choices_of_parent(const std::map<std::string, std::string, std::less<>>& environment) {
  Choices choices;
  for (const SettingKey& key : kSettingKeys) {
    if (environment.contains(key.variable)) choices.emplace(key.name, environment.at(key.variable));
  }
  return choices;
}

int64_t parse_size(std::string_view text) {
  static const RE2 kSize(R"(\s*(\d+\.?\d*|\.\d+)\s*(?i:([kmgt])(?:i?b)?|b)?\s*)");
  std::string number;
  std::string unit;
  if (!RE2::FullMatch(text, kSize, &number, &unit))
    throw Error(fmt::format("'{:.80}' is not a size such as 500MB or 2G, or 0 for no cap", text));
  double count = HUGE_VAL;
  std::from_chars(number.data(), number.data() + number.size(), count);
  const size_t power =
      unit.empty() ? 0 : std::string_view("kmgt").find(static_cast<char>(std::tolower(unit[0]))) + 1;
  const double bytes = std::ceil(std::ldexp(count, 10 * static_cast<int>(power)));
  if (bytes >= 0x1p63) throw Error(fmt::format("'{:.80}' is too large; 0 means no cap", text));
  return static_cast<int64_t>(bytes);
}

}  // namespace whynan
