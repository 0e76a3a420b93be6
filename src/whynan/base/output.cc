#include "whynan/base/output.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "whynan/base/error.h"
#include "whynan/base/paths.h"

namespace whynan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIsInput = "it is also an input, which is never changed";

// The number of our own descriptor, if the path is /dev/fd/N.
std::optional<int> descriptor_named(const fs::path& path) {
  if (!fs::is_symlink(path) || !is_same_file(path.parent_path(), "/proc/self/fd")) return std::nullopt;
  return std::stoi(path.filename());
}

// Follows links to a file that need not exist. It stops at a descriptor, whose file is the shell's business.
fs::path target_of(const fs::path& path) {
  (void)fs::status(path);  // throws if the links form a loop
  fs::path target = fs::absolute(path);
  while (fs::is_symlink(target) && !descriptor_named(target))
    target = target.parent_path() / fs::read_symlink(target);
  return target;
}

// The path, or else the nearest thing above it that exists.
fs::path nearest_existing(fs::path path) {
  while (!fs::exists(fs::symlink_status(path))) path = path.parent_path();
  return path;
}

// So that a crash of the machine cannot leave the new name on a file that never reached the disk.
void flush_to_disk(const fs::path& file) {
  const int descriptor = open(file.c_str(), O_WRONLY | O_CLOEXEC);
  const int error = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  if (error != 0) refuse_to_write(file, std::strerror(error));
}

void take_owner_and_mode(const fs::path& from, const fs::path& to) {
  struct stat old {};
  if (stat(from.c_str(), &old) != 0) return;
  // Only root can give a file away, and some file systems have no modes.
  if (chown(to.c_str(), old.st_uid, old.st_gid) != 0 && chown(to.c_str(), geteuid(), old.st_gid) != 0)
    old.st_mode &= ~S_IRWXG;
  chmod(to.c_str(), old.st_mode & ACCESSPERMS);
}

void keep_from_others(const fs::path& folder) {
  std::error_code has_no_modes;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    fs::permissions(entry, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove,
                    has_no_modes);
}

// The renames that put what `from` holds into `to`. Folders of one name are merged.
void plan_moves(const fs::path& from, const fs::path& to, std::vector<std::pair<fs::path, fs::path>>& moves) {
  if (!fs::exists(fs::symlink_status(to))) {
    moves.emplace_back(from, to);
  } else if (fs::is_directory(from) && fs::is_directory(to)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(from))
      plan_moves(entry, to / entry.path().filename(), moves);
  } else {
    refuse_to_write(to, "it is there already");
  }
}

}  // namespace

OutputFile::OutputFile(fs::path path, Rules rules) : path_(std::move(path)), rules_(std::move(rules)) {
  check();
}

bool OutputFile::is_stream() const {
  return fs::is_fifo(path_) || fs::is_character_file(path_) || descriptor_named(target_of(path_));
}

void OutputFile::check() const try {
  const fs::path target = target_of(path_);
  if (const std::optional<int> descriptor = descriptor_named(target)) {
    if ((fcntl(*descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY)
      refuse_to_write(path_, "it is open for reading only");
    return;
  }
  if (fs::exists(path_) && access(path_.c_str(), W_OK) != 0) refuse_to_write(path_, std::strerror(errno));
  if (is_stream()) return;
  if (fs::is_directory(target) || !target.has_filename()) refuse_to_write(path_, std::strerror(EISDIR));
  for (const fs::path& input : rules_.inputs) {
    if (is_same_file(input, target)) refuse_to_write(path_, kIsInput);
  }
  if (fs::exists(target)) check_existing(target);
  const fs::path folder = nearest_existing(target.parent_path());
  throw_if_unwritten(path_, try_writing_in(folder));
  if (folder != target.parent_path() && !rules_.makes_folders)
    refuse_to_write(path_, "its folder does not exist");
} catch (const fs::filesystem_error& error) {
  refuse_to_write(path_, error.code().message());
}

void OutputFile::check_existing(const fs::path& target) const {
  if (fs::is_regular_file(target) && fs::is_empty(target)) {
    // A dump has empty files of its own.
    for (const fs::path& input : rules_.inputs) {
      if (std::error_code error; fs::is_directory(input, error) && is_within(target, input))
        refuse_to_write(path_, kIsInput);
    }
  } else if (!fs::is_regular_file(target) || !rules_.is_of_kind(path_)) {
    refuse_to_write(path_, "it is there already, and is not " + rules_.kind);
  }
}

void OutputFile::write_to_stream(std::string_view bytes) const {
  // Opening a descriptor's path anew would lose its position, and fails for a socket.
  const std::optional<int> descriptor = descriptor_named(target_of(path_));
  throw_if_unwritten(path_,
                     descriptor ? write_to_descriptor(*descriptor, bytes) : append_to_file(path_, bytes));
}

void OutputFile::write(std::string_view bytes) const {
  check();
  if (is_stream()) return write_to_stream(bytes);
  write_with([&](const fs::path& draft) { throw_if_unwritten(path_, append_to_file(draft, bytes)); });
}

void OutputFile::write_with(const std::function<void(const fs::path&)>& fill) const try {
  const fs::path target = target_of(path_);
  const DraftFolder folder(is_stream() ? fs::temp_directory_path() : nearest_existing(target.parent_path()));
  const fs::path draft = folder.path() / target.filename();
  write_new_file(draft, {}, rules_.mode);
  fill(draft);
  if (is_stream()) return write_to_stream(MappedFile(draft).bytes());
  flush_to_disk(draft);
  fs::create_directories(target.parent_path());  // first, since new/../file is not there until then
  check();
  take_owner_and_mode(target, draft);
  fs::rename(draft, target);
} catch (const fs::filesystem_error& error) {
  refuse_to_write(path_, error.code().message());
}

OutputFolder::OutputFolder(fs::path path, Rules rules) : path_(std::move(path)), rules_(std::move(rules)) {
  try {
    check();
    // Inside the folder if that exists, since it may be a mount point or have a read-only parent.
    draft_.emplace(nearest_existing(target_of(without_final_slash(path_))));
    fs::create_directory(draft());
  } catch (const fs::filesystem_error& error) {
    refuse_to_write(path_, error.code().message());
  }
}

void OutputFolder::check() const {
  for (const fs::path& input : rules_.inputs) {
    if (is_same_file(input, path_)) refuse_to_write(path_, kIsInput);
  }
  if (rules_.why_empty.empty() || !fs::exists(path_)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (!entry.path().filename().string().starts_with(kDraftPrefix))
      throw WriteError(fmt::format("{}: is not empty{}", path_.string(), rules_.why_empty));
  }
}

void OutputFolder::publish() const try {
  check();
  if (rules_.is_private) keep_from_others(draft_->path());
  const fs::path target = target_of(without_final_slash(path_));
  fs::create_directories(target.parent_path());
  std::vector<std::pair<fs::path, fs::path>> moves;
  plan_moves(draft(), target, moves);
  for (size_t done = 0; done < moves.size(); ++done) {
    std::error_code error;
    fs::rename(moves[done].first, moves[done].second, error);
    if (!error) continue;
    for (std::error_code ignored; done > 0; --done)
      fs::rename(moves[done - 1].second, moves[done - 1].first, ignored);
    refuse_to_write(path_, error.message());
  }
} catch (const fs::filesystem_error& error) {
  refuse_to_write(path_, error.code().message());
}

}  // namespace whynan
