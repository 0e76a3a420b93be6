// Reads [tool.whynan] of a pyproject.toml.

#include <fmt/core.h>
#include <re2/re2.h>

#include <algorithm>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/libraries/entries.h"
#include "whynan/record/settings.h"

namespace whynan {
namespace {

constexpr size_t kMaxProjectBytes = size_t{1} << 20U;

std::filesystem::path nearest_project_file(const std::filesystem::path& start) {
  std::error_code error;
  for (auto folder = std::filesystem::canonical(start, error); !folder.empty();
       folder = folder.parent_path()) {
    if (is_regular_file(folder / "pyproject.toml", error)) return folder / "pyproject.toml";
    if (!folder.has_relative_path()) break;
  }
  return {};
}

// For text that cannot be parsed, which is our concern only if it was meant for us.
bool seems_to_have_our_table(std::string_view bytes) {
  static const RE2 kTable(R"((?m)^[^\w#\n]*tool["'\s]*(?:\.|\][^\[]*^)["'\s]*whynan["' \t]*(?:[\].=]|$))",
                          RE2::Latin1);
  std::string text(bytes);
  std::erase(text, '\0');  // as in UTF-16
  std::replace(text.begin(), text.end(), '\r', '\n');
  return RE2::PartialMatch(text, kTable);
}

const char* wanted_for(SettingKey::Type type) {
  return std::array{"a string", "a string or a whole number", "true or false, with no quotes",
                    "a string or a list of strings", "a string, a whole number or a list of those"}[type];
}

std::string text_of_item(const toml::node& node, SettingKey::Type type) {
  using enum SettingKey::Type;
  if (node.is_boolean() && type == kSwitch) return node.as_boolean()->get() ? "true" : "false";
  if (node.is_string() && type != kSwitch) return node.as_string()->get();
  if (node.is_integer() && (type == kWordOrNumber || type == kWordsOrNumbers))
    return std::to_string(node.as_integer()->get());
  throw Error(fmt::format("it must be {}", wanted_for(type)));
}

std::string text_of_value(const toml::node& node, SettingKey::Type type) {
  if (type == SettingKey::kLibraries) return library_entries_as_text(node);
  if (!node.is_array() || (type != SettingKey::kWords && type != SettingKey::kWordsOrNumbers))
    return text_of_item(node, type);
  std::string text;
  for (const toml::node& item : *node.as_array())
    text += (text.empty() ? "" : ",") + text_of_item(item, type);
  return text;
}

Choices choices_in(const toml::node& ours, const std::string& file) {
  if (!ours.is_table())
    throw Error(fmt::format("{}:{}: tool.whynan: it must be a table", file, ours.source().begin.line));
  Choices choices;
  for (const auto& [key, value] : *ours.as_table()) {
    try {
      const std::string text = text_of_value(value, setting_key(key.str()).type);
      check_choice(key.str(), text);
      choices.emplace(key.str(), text);
    } catch (const Error& cause) {
      throw Error(fmt::format("{}:{}: tool.whynan.{:.80}: {}", file, key.source().begin.line, key.str(),
                              cause.what()));
    }
  }
  return choices;
}

}  // namespace

Choices choices_of_project(const std::filesystem::path& folder) {
  const std::string path = nearest_project_file(folder);
  if (path.empty()) return {};
  const MappedFile file(path);
  if (file.bytes().size() > kMaxProjectBytes) {
    if (!seems_to_have_our_table(file.bytes())) return {};
    throw Error(fmt::format("{}: larger than 1 MiB, the most that whynan reads settings from", path));
  }
  if (has_deep_key(file.bytes())) {
    if (!seems_to_have_our_table(file.bytes())) return {};
    throw Error(fmt::format("{}: a dotted key is nested past the limit of 32 parts", path));
  }
  try {
    const toml::table root = toml::parse(file.bytes());
    const toml::node* ours = root["tool"]["whynan"].node();
    return ours != nullptr ? choices_in(*ours, path) : Choices{};
  } catch (const toml::parse_error& error) {
    if (!seems_to_have_our_table(file.bytes())) return {};
    throw Error(fmt::format("{}:{}: not valid TOML, so [tool.whynan] cannot be read: {}", path,
                            error.source().begin.line, error.description()));
  }
}

}  // namespace whynan
