#pragma once

#include <stdexcept>

namespace whynan {

// Input that whynan cannot use. The message is for the user: it names the file and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace whynan
