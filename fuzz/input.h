#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// An input is a list of named parts: files, records or calls. A mark ends each, since a mutation would
// spoil a length.
namespace whynan::fuzz {

struct Part {
  std::string name;
  std::string bytes;
};
using Input = std::vector<Part>;

Input split_input(std::string_view bytes);
std::string join_input(const Input& input);

// An empty folder in memory, until the next call.
std::filesystem::path fresh_folder();

// Adds what a file needs around a part, such as its checksum.
using Wrap = std::function<std::string(const Part&)>;
std::string as_record(const Part& part);

// Appends each part to the file of its name, in a fresh folder.
std::filesystem::path write_files(const Input& input, const Wrap& wrap = &Part::bytes);

}  // namespace whynan::fuzz
