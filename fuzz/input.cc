#include "fuzz/input.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "whynan/base/file.h"
#include "whynan/base/framing.h"

namespace whynan::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEndOfPart = "\n--8<--\n";

std::string_view take_before(std::string_view& bytes, std::string_view mark) {
  const std::string_view taken = bytes.substr(0, bytes.find(mark));
  bytes.remove_prefix(std::min(bytes.size(), taken.size() + mark.size()));
  return taken;
}

struct Scratch {
  fs::path path = (access("/dev/shm", W_OK) == 0 ? fs::path("/dev/shm") : fs::temp_directory_path()) /
                  fmt::format("whynan-fuzz-{}", getpid());

  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

bool stays_inside(const std::string& name) {
  constexpr size_t kLongestName = 200;
  return !name.empty() && name.size() <= kLongestName && name[0] != '/' &&
         name.find("..") == std::string::npos && name.find('\0') == std::string::npos;
}

}  // namespace

Input split_input(std::string_view bytes) {
  Input input;
  while (!bytes.empty()) {
    std::string_view part = take_before(bytes, kEndOfPart);
    const std::string_view name = take_before(part, "\n");
    input.push_back({std::string(name), std::string(part)});
  }
  return input;
}

std::string join_input(const Input& input) {
  std::string bytes;
  for (const Part& part : input) bytes.append(part.name).append("\n").append(part.bytes).append(kEndOfPart);
  return bytes;
}

fs::path fresh_folder() {
  static const Scratch kScratch;
  fs::remove_all(kScratch.path);
  fs::path folder = kScratch.path / "input";
  make_folders(folder);
  return folder;
}

std::string as_record(const Part& part) {
  std::string frame;
  append_frame(frame, part.bytes);
  return frame;
}

fs::path write_files(const Input& input, const Wrap& wrap) {
  fs::path folder = fresh_folder();
  std::map<std::string, std::string> files;
  for (const Part& part : input) {
    if (stays_inside(part.name)) files[part.name] += wrap(part);
  }
  for (const auto& [name, bytes] : files) {
    // One name may be both a file and a folder. The file wins.
    std::error_code ignored;
    if (name.find('/') != std::string::npos) fs::create_directories((folder / name).parent_path(), ignored);
    ignored = append_to_file(folder / name, bytes);
  }
  return folder;
}

}  // namespace whynan::fuzz
