#pragma once

#include <stdexcept>
#include <string>

namespace whynan {

// Input that whynan cannot use. The message is for the user: it names the file and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file that could not be written.
class WriteError : public Error {
 public:
  using Error::Error;
};

// Where a reader had to stop. What came before it is still good.
struct Damage {
  std::string message;  // with the file and the offset
  bool torn = false;    // only the last record is lost, as when a writer is killed or still runs
};

}  // namespace whynan
