// Gives each file under a folder to the target that its own folder names, in limited time and memory.

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fuzz/targets.h"
#include "whynan/base/file.h"

namespace {

constexpr unsigned kMaxSeconds = 30;

void replay(const std::filesystem::path& file) {
  fmt::print(stderr, "{}\n", file.string());
  alarm(kMaxSeconds);
  const whynan::fuzz::Target target = whynan::fuzz::target_named(file.parent_path().filename().string());
  target(whynan::fuzz::split_input(whynan::MappedFile(file).bytes()));
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 2) throw whynan::Error("usage: replay_cases FOLDER");
#ifndef WHYNAN_IS_SANITIZED  // a sanitizer reserves terabytes
  const rlimit memory{rlim_t{1} << 30U, rlim_t{1} << 30U};
  setrlimit(RLIMIT_DATA, &memory);
#endif
  for (const auto& entry : std::filesystem::recursive_directory_iterator(arguments[1])) {
    if (entry.is_regular_file()) replay(entry);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
