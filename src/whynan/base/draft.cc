#include "whynan/base/draft.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>

namespace whynan {
namespace {

constexpr std::array kEndingSignals = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};

std::atomic<const DraftFolder*> innermost_draft = nullptr;

// remove_all allocates, which a signal handler may not.
void remove_tree(int parent, const char* name) {
  if (unlinkat(parent, name, 0) == 0) return;
  const int folder = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  if (folder < 0) return;
  alignas(dirent64) std::array<char, 2048> listing{};
  for (ssize_t size = 0; (size = getdents64(folder, listing.data(), listing.size())) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(listing.data() + at);
      if (const std::string_view inner = entry->d_name; inner != "." && inner != "..")
        remove_tree(folder, entry->d_name);
      at += entry->d_reclen;
    }
  }
  close(folder);
  unlinkat(parent, name, AT_REMOVEDIR);
}

}  // namespace

DraftFolder::DraftFolder(const std::filesystem::path& parent)
    : path_((parent / kDraftPrefix).string() + "XXXXXX"), outer_(innermost_draft) {
  if (mkdtemp(path_.data()) == nullptr)
    throw std::filesystem::filesystem_error("mkdtemp", parent, {errno, std::generic_category()});
  innermost_draft = this;
  sigemptyset(&handled_);
  for (const int number : kEndingSignals) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    std::signal(number, remove_all_and_die);
    sigaddset(&handled_, number);
  }
}

DraftFolder::~DraftFolder() {
  remove_tree(AT_FDCWD, path_.c_str());
  innermost_draft = outer_;
  for (const int number : kEndingSignals) {
    if (sigismember(&handled_, number) == 1) std::signal(number, SIG_DFL);
  }
}

void DraftFolder::remove_all_and_die(int number) {
  for (const DraftFolder* draft = innermost_draft; draft != nullptr; draft = draft->outer_)
    remove_tree(AT_FDCWD, draft->path_.c_str());
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace whynan
