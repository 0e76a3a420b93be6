#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace whynan {

inline constexpr std::string_view kPresenceSuffix = ".running";

// A file that names the process that writes a journal. A lock would need a descriptor, which the program may
// close and its children would inherit.
class Presence {
 public:
  Presence(const std::filesystem::path& folder, const std::string& process);
  ~Presence();
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;

  // Other machines and containers cannot see the process, and go by the file's age.
  void renew();

 private:
  std::filesystem::path path_;
  int pid_;
  std::chrono::steady_clock::time_point renewed_ = std::chrono::steady_clock::now();
};

bool is_present(const std::filesystem::path& folder, const std::string& process);

}  // namespace whynan
