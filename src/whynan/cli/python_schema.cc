#include "whynan/cli/python_schema.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include "whynan/cli/child.h"

namespace whynan::cli {
namespace {

namespace fs = std::filesystem;

// The answer, or the reason for a failure, comes back in a file in our memory.
fs::path ask(std::vector<std::string> words) {
  fs::path answer = fmt::format("/proc/{}/fd/{}", getpid(), memfd_create("whynan-schema", MFD_CLOEXEC));
  words.insert(words.begin(),
               {from_launcher("WHYNAN_PYTHON"), from_launcher("WHYNAN_PACKAGE") + "/_tf_schema.py", answer});
  if (run_child(words).status == 0) return answer;
  const MappedFile reason(answer);
  throw Error(reason.bytes().empty() ? "Python failed to read TensorFlow's schema"
                                     : std::string(reason.bytes()));
}

}  // namespace

fs::path PythonSchema::op_list() { return ask({"op-list"}); }

fs::path PythonSchema::to_binary(std::string_view message_type, const fs::path& text) {
  return ask({"to-binary", std::string(message_type), text});
}

fs::path PythonSchema::to_text(std::string_view message_type, const fs::path& binary) {
  return ask({"to-text", std::string(message_type), binary});
}

}  // namespace whynan::cli
