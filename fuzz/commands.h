#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "fuzz/input.h"
#include "whynan/blame/report.h"

// What the commands do with their input, with the output thrown away. A refusal ends only its own command.
namespace whynan::fuzz {

void render(const Report& report);

// One of explain, report, diff, export and inspect, since all would be slow. The first part names it.
void use_run(const std::filesystem::path& folder, const Input& input);
void inspect_run(const std::filesystem::path& folder, std::span<const std::string> commands);

// scan and diff.
void use_weights(const std::filesystem::path& path);

}  // namespace whynan::fuzz
