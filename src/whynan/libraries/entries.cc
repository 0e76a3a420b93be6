// Reads the entries of libraries.toml, and those of [[tool.whynan.libraries]].

#include "whynan/libraries/entries.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "whynan/base/error.h"
#include "whynan/base/words.h"
#include "whynan/libraries/libraries.h"

namespace whynan {
namespace {

// The characters of a Python name, and `others`. A quote is never among them.
bool is_made_of(std::string_view text, std::string_view others) {
  return !text.empty() && std::ranges::all_of(text, [&](char letter) {
    const auto byte = static_cast<unsigned char>(letter);
    return std::isalnum(byte) != 0 || byte == '_' || byte >= 0x80 ||
           others.find(letter) != std::string_view::npos;
  });
}

std::vector<std::string> strings_at(const toml::table& table, std::string_view key, std::string_view others,
                                    std::string_view wanted) {
  std::vector<std::string> strings;
  const auto add = [&](const toml::node& item) {
    if (!item.is_string()) throw Error(fmt::format("{} must be a string or a list of strings", key));
    const std::string& text = strings.emplace_back(item.as_string()->get());
    if (!is_made_of(text, others) || text.starts_with('/'))
      throw Error(fmt::format("{}: '{:.80}' is not {}", key, text, wanted));
  };
  const toml::node* value = table.get(key);
  if (value == nullptr) return strings;
  if (const toml::array* items = value->as_array()) {
    for (const toml::node& item : *items) add(item);
  } else {
    add(*value);
  }
  if (strings.empty()) throw Error(fmt::format("{} is an empty list", key));
  return strings;
}

bool is_of_commands(LibraryRole role) {
  return role == LibraryRole::kLauncher || role == LibraryRole::kUtility;
}

std::string_view key_of_names(LibraryRole role) {
  if (is_of_commands(role)) return "commands";
  return role == LibraryRole::kStepCounter ? "variables" : "functions";
}

LibraryRole role_in(const toml::table& table) {
  const std::optional<std::string> name = table["role"].value<std::string>();
  const auto* const found = std::ranges::find(kLibraryRoleNames, name.value_or(""));
  if (found != kLibraryRoleNames.end()) return static_cast<LibraryRole>(found - kLibraryRoleNames.begin());
  throw Error(
      fmt::format("{}; the roles are {}",
                  name ? fmt::format("there is no role '{:.80}'", *name) : "it needs a role, as a string",
                  fmt::join(kLibraryRoleNames, ", ")));
}

LibraryEntry entry_in(const toml::node& node) {
  if (!node.is_table()) throw Error("it must be a table");
  const toml::table& table = *node.as_table();
  const LibraryRole role = role_in(table);
  const std::string_view names = key_of_names(role);
  for (const auto& [key, value] : table) {
    if (!is_one_of(key.str(), {"role", "package", "files", names}))
      throw Error(
          fmt::format("no such key '{:.80}'; the keys are role, package, files, {}", key.str(), names));
  }
  if (is_of_commands(role)) {
    if (!table.contains(names) || table.contains("package")) throw Error("it needs commands, and no package");
    return {role,
            {},
            strings_at(table, "files", "*?[]!-.", "the name of a script, such as *.sh"),
            strings_at(table, names, "*?[]!-. ", "the name of a command, such as ssh or docker run")};
  }
  if (!table.contains("package")) throw Error("it needs a package");
  return {role, strings_at(table, "package", "", "the name of a top-level package, as it is imported"),
          strings_at(table, "files", "*?[]!-./", "a path below the package's folder, such as optim/*.py"),
          strings_at(table, names, "*?[]!-<>", "a name without its class, such as step or load_*")};
}

std::vector<LibraryEntry> entries_in(const toml::node* node) {
  if (node == nullptr || !node->is_array())
    throw Error("it must be a list of tables, each headed [[tool.whynan.libraries]]");
  std::vector<LibraryEntry> entries;
  for (const toml::node& item : *node->as_array()) {
    try {
      entries.push_back(entry_in(item));
    } catch (const Error& cause) {
      throw Error(fmt::format("entry {}: {}", entries.size() + 1, cause.what()));
    }
  }
  return entries;
}

}  // namespace

std::string library_entries_as_text(const toml::node& entries) {
  const auto list = [](std::string_view key, const std::vector<std::string>& items) {
    return items.empty() ? "" : fmt::format(",{}=['{}']", key, fmt::join(items, "','"));
  };
  std::string text;
  for (const LibraryEntry& entry : entries_in(&entries)) {
    text += fmt::format("{{role='{}'{}{}{}}},", kLibraryRoleNames[static_cast<size_t>(entry.role)],
                        list("package", entry.packages), list("files", entry.files),
                        list(key_of_names(entry.role), entry.names));
  }
  return fmt::format("libraries=[{}]", text);
}

std::vector<LibraryEntry> parse_library_entries(std::string_view text) try {
  if (has_deep_key(text)) throw Error("a dotted key is nested too deeply");
  return entries_in(toml::parse(text).get("libraries"));
} catch (const toml::parse_error& error) {
  throw Error(fmt::format("not valid TOML: {}", error.description()));
}

}  // namespace whynan
