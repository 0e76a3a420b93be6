#pragma once

#include <map>

#include "whynan/debug_ops/server/budget.h"
#include "whynan/formats/tfdbg/v1_dump.h"
#include "whynan/formats/tfdbg/v2_writer.h"

// The Python stacks of a graph's nodes, and their source files. They come by calls of their own, which say
// nothing of the client but its host.
namespace whynan::tfdbg {

// The part of a CallTraceback that says where each node was made.
struct Traceback {
  struct Frame {
    int64_t file = 0;  // this and `function` are keys of `texts`
    int64_t line = 0;
    int64_t function = 0;
    bool operator<(const Frame& other) const {
      return std::tie(file, line, function) < std::tie(other.file, other.line, other.function);
    }
  };
  std::map<std::string, std::vector<Frame>> stacks;
  std::map<int64_t, std::string> texts;
};

// What one client is found to have sent.
struct Code {
  Traceback traceback;
  std::map<std::string, std::shared_ptr<const std::string>>
      sources;  // serialized DebuggedSourceFiles, by path
};

// Keeps code until a run claims it. The `add` functions throw Error.
class CodeInbox {
 public:
  void add_traceback(const std::string& host, std::string_view message);
  void add_sources(const std::string& host, std::string_view message);

  // The newest traceback from `host` that has every node that the run asks for.
  std::optional<Code> claim(const std::string& host, const CoreMetadata& run);
  // Empties the inbox, and returns what was never claimed.
  std::vector<Code> take_unclaimed();
  [[nodiscard]] bool is_full() const;

 private:
  struct Source {
    std::shared_ptr<const std::string> message;
    bool claimed = false;
  };
  Code with_sources(const std::string& host, Traceback traceback);

  std::vector<std::pair<std::string, Traceback>> tracebacks_;
  std::map<std::pair<std::string, std::string>, Source> sources_;  // by host and path
  uint64_t received_ = 0;
};

// Stores code as a v2 file set, which is made on first need.
class CodeWriter {
 public:
  CodeWriter(std::filesystem::path folder, Budget& disk) : folder_(std::move(folder)), disk_(disk) {}
  // Throws WriteError.
  void write(const Code& code);

 private:
  void add(EncodedRecord record);

  std::filesystem::path folder_;
  Budget& disk_;
  std::optional<V2Writer> writer_;
  int64_t files_ = 0;
  int64_t frames_ = 0;
};

}  // namespace whynan::tfdbg
