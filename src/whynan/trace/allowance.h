#pragma once

#include <filesystem>
#include <string>

// Shares the cap of a trace folder among its processes. They agree on nothing but what the folder shows.
namespace whynan {

struct Allowance {
  size_t bytes = 0;    // for this process's events
  size_t writers = 1;  // the running processes that have events
};

struct Thinned {
  int64_t events = 0;
  int64_t ops = 0;  // of the ended workers whose journals were removed
};

// Ended processes cannot thin their own files, so this first removes what they hold beyond their part.
Allowance claim_allowance(const std::filesystem::path& folder, const std::string& process, size_t cap,
                          Thinned& thinned);

// Of a file, or of all that a folder holds. Links are not followed.
size_t bytes_under(const std::filesystem::path& path);

}  // namespace whynan
