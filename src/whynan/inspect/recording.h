#pragma once

#include <memory>

#include "whynan/blame/report.h"
#include "whynan/inspect/node_graph.h"
#include "whynan/inspect/summary.h"
#include "whynan/trace/reader.h"

namespace whynan::inspect {

// One recorded output, as far as it is known without reading its values.
struct Entry {
  int64_t number = 0;  // its place in the recording
  NodeId node = 0;
  int slot = 0;
  std::string_view debug_op;  // of a v1 dump, or the mode of a v2 dump
  std::string_view device;
  std::optional<int64_t> step;
  std::optional<int64_t> run;   // which Session.run of a v1 dump, from 0
  std::optional<int64_t> time;  // microseconds since 1970
  bool has_elements = false;
};

struct Contents {
  Summary summary;
  const tf::Tensor* stored = nullptr;  // the elements, or else the vector that a debug op made of them
  std::string damage;                  // why it could not be read

  static Contents damaged(std::string_view why);
};

enum class Want : uint8_t { kSkip, kRead, kStop };
using Chooser = std::function<Want(const Entry&)>;
// What it is given lives for the length of the call.
using Visitor = std::function<void(const Entry&, const Contents&)>;

// A whynan trace or a tfdbg dump. Its nodes are held in memory; its tensors are streamed from the files.
class Recording {
 public:
  virtual ~Recording() = default;

  // "trace", "tfdbg1" or "tfdbg2"
  [[nodiscard]] virtual std::string_view kind() const = 0;
  // Offers each entry to `choose` in the order of recording, and reads those that it wants.
  void stream(const Chooser& choose, const Visitor& visit);
  // The graph with its edges, which may take a pass over the files.
  virtual const NodeGraph& wired_graph() { return graph_; }
  // Throws Error if the tensors contradict the graph. Otherwise it says what could be checked.
  virtual std::string check_order() = 0;
  [[nodiscard]] virtual std::vector<ModuleError> module_errors() const { return {}; }
  // The lines of a file that the stacks name; none if they are not to be had. `recorded` are the stacks' own.
  [[nodiscard]] virtual std::vector<std::string> source(const std::string& path,
                                                        const std::map<int64_t, std::string>& recorded) const;

  [[nodiscard]] const NodeGraph& graph() const { return graph_; }
  // What is missing or damaged, as far as it has been met.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  [[nodiscard]] std::string why_no_elements(const Entry& entry) const;

 protected:
  // For `stream`, whose `visit` throws no Error.
  virtual void offer_entries(const Chooser& choose, const Visitor& visit) = 0;
  void note(std::string_view text);
  void note_gaps(const Trace& trace);

  NodeGraph graph_;

 private:
  std::vector<std::string> notes_;
  std::unordered_set<std::string> noted_;
};

// Takes what open_trace takes. Throws Error.
std::unique_ptr<Recording> open_recording(const std::filesystem::path& path);

std::unique_ptr<Recording> open_stored_trace(const std::filesystem::path& folder);
std::unique_ptr<Recording> open_v1_dump(const std::filesystem::path& root);
std::unique_ptr<Recording> open_v2_dump(const std::filesystem::path& path);

}  // namespace whynan::inspect
