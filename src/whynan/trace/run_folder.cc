#include "whynan/trace/run_folder.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <random>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/trace/roster.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

// Shorter numbers are those of a job's machines or ranks.
constexpr size_t kDigits = 4;

int64_t highest_number(const fs::path& runs) {
  int64_t highest = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(runs, error)) {
    const std::string name = entry.path().filename();
    int number = 0;
    const char* end = name.data() + name.size();
    if (name.size() >= kDigits && std::from_chars(name.data(), end, number).ptr == end)
      highest = std::max<int64_t>(highest, number);
  }
  return highest;
}

fs::path numbered(const fs::path& runs, int64_t number) {
  return runs / fmt::format("{:0{}}", number, kDigits);
}

// Containers and shared checkouts often have a read-only working folder.
std::optional<fs::path> temporary_folder() {
  std::error_code error;
  std::string name = fs::temp_directory_path(error) / "whynan-XXXXXX";
  if (error || mkdtemp(name.data()) == nullptr) return std::nullopt;
  return name;
}

fs::path sharing_note(const fs::path& folder) {
  return folder / fmt::format("{}{}", kSharingPrefix, geteuid());
}

// Read permission for the group and for others, each if it may write to the folder.
fs::perms readers_who_may_join(const fs::path& folder) {
  std::error_code error;
  const fs::perms mode = fs::status(folder, error).permissions();
  const auto read_if = [&](fs::perms write, fs::perms read) {
    return !error && (mode & write) == write ? read : fs::perms::none;
  };
  return read_if(fs::perms::group_write, fs::perms::group_read) |
         read_if(fs::perms::others_write, fs::perms::others_read);
}

void prepare_chosen_folder(const fs::path& out, bool joins) {
  std::error_code error;
  if (joins) {
    // The umask decides whether the user's group may join.
    make_private_folder(out, fs::perms::owner_all | fs::perms::group_all);
    if (readers_who_may_join(out) != fs::perms::none) write_new_file(sharing_note(out), {});
    return;
  }
  if (holds_trace(out))
    throw Error(fmt::format("{}: already holds a trace; choose another folder", out.string()));
  if (fs::exists(out / kNotesName, error))
    refuse_to_write(out, fmt::format("a trace would take its {} for its own", kNotesName));
  make_private_folder(out);
  fs::remove(sharing_note(out), error);
  fs::remove(out / kRosterName, error);
}

}  // namespace

bool holds_trace(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator entries(folder, error);
  return std::any_of(begin(entries), end(entries),
                     [](const fs::directory_entry& entry) { return entry.path().extension() == ".journal"; });
}

fs::path create_run_folder(const fs::path& out, bool joins) {
  std::error_code error;
  if (!out.empty()) {
    prepare_chosen_folder(out, joins);
    return out;
  }
  const fs::path runs = kRunsFolder;
  if (fs::create_directory(runs, error)) std::ofstream(runs / ".gitignore") << "*\n";
  // Creating the folder claims the number, so runs that start together get one each.
  for (int64_t number = highest_number(runs) + 1;; ++number) {
    fs::path folder = numbered(runs, number);
    if (claim_folder(folder, error)) return folder;
    if (error) return temporary_folder().value_or(folder);
  }
}

fs::perms trace_file_mode(const fs::path& folder) {
  // Its owner counts, since whoever may write to the folder could have put it there.
  struct stat note {};
  const bool is_shared = lstat(sharing_note(folder).c_str(), &note) == 0 && note.st_uid == geteuid();
  return is_shared ? kPrivateFile | readers_who_may_join(folder) : kPrivateFile;
}

std::vector<fs::path> folders_of_run(const fs::path& path) {
  const fs::path run = latest_run(path);
  std::vector<fs::path> parts;
  std::error_code error;
  if (holds_trace(run)) return {run};
  for (const fs::directory_entry& entry : fs::directory_iterator(run, error)) {
    if (holds_trace(entry.path())) parts.push_back(entry.path());
  }
  std::sort(parts.begin(), parts.end());
  return parts.empty() ? std::vector{run} : parts;
}

fs::path segment_path(const fs::path& folder, std::string_view process, int number) {
  // A letter for each further digit keeps the names in order.
  constexpr size_t kSegmentDigits = 6;
  const std::string digits = fmt::format("{:0{}}", number, kSegmentDigits);
  return folder /
         fmt::format("{}.{}{}.events", process, std::string(digits.size() - kSegmentDigits, 'x'), digits);
}

std::error_code replace_file(const fs::path& path, std::string_view process, std::string_view bytes) {
  const fs::path draft = path.parent_path() / fmt::format("{}{}", process, kDraftSuffix);
  std::error_code error = append_to_file(draft, bytes, trace_file_mode(path.parent_path()));
  if (!error) fs::rename(draft, path, error);
  if (std::error_code ignored; error) fs::remove(draft, ignored);
  return error;
}

std::string unique_key(std::string_view prefix) {
  return fmt::format("{}-{:08x}", prefix, std::random_device()());
}

fs::path latest_run(const fs::path& path) {
  const int64_t highest = holds_trace(path) ? 0 : highest_number(path);
  return highest > 0 ? numbered(path, highest) : path;
}

}  // namespace whynan
