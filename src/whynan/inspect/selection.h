#pragma once

#include "whynan/inspect/recording.h"

namespace re2 {
class RE2;
}

namespace whynan::inspect {

// A user's regex, which may match any part of a name.
class Pattern {
 public:
  // Throws Error.
  explicit Pattern(const std::string& regex);
  [[nodiscard]] bool matches(std::string_view text) const;

 private:
  std::shared_ptr<const re2::RE2> regex_;
};

// Which tensors are meant. A field that is empty or absent lets all pass.
struct Selection {
  std::optional<std::string> node;
  std::optional<int> slot;
  std::string debug_op;
  std::optional<int64_t> step;
  std::optional<int64_t> run;
  std::string name_pattern;
  std::string filter;  // has_inf_or_nan, has_nan, has_inf or unknown
  std::string op_pattern;
  std::string excluded_pattern;
  int64_t first_number = 0;
};

// A Selection, made ready for one recording.
class Selector {
 public:
  // Throws Error for an unknown node or filter, or a bad regex.
  Selector(const Recording& recording, Selection selection);

  bool admits(const Entry& entry);
  [[nodiscard]] bool has_filter() const { return filter_ != nullptr; }
  // Absent where the record says too little.
  [[nodiscard]] std::optional<bool> passes_filter(const Summary& summary) const {
    return has_filter() ? filter_(summary) : true;
  }

 private:
  const NodeGraph& graph_;
  Selection selection_;
  std::optional<NodeId> node_;
  Pattern names_, ops_, excluded_;
  std::optional<bool> (*filter_)(const Summary&) = nullptr;
  std::vector<std::optional<bool>> admitted_nodes_;
};

// 12 for "#12". Both throw Error.
int64_t number_named(std::string_view subject);
void read_tensor(Recording& recording, int64_t number, const Visitor& visit);

// Hands over what a debug op stored for each selected tensor: its elements, unless another debug op is named.
// Throws Error if there is no such tensor, or none has what is asked for.
void read_values(Recording& recording, const Selection& selection,
                 const std::function<void(const tf::Tensor&)>& use);

// How the records of a node or a tensor stand.
struct Tally {
  int64_t records = 0;
  int64_t bad = 0;
  int64_t unknown = 0;
  int64_t shown_number = 0;  // of the first bad record, or else of the first of all
  std::optional<int64_t> shown_step;
  std::string shown;

  void add(const Entry& entry, const Summary& summary);
  [[nodiscard]] std::string text() const;
};

inline constexpr int kAnySlot = -1;
using Tallies = std::map<std::pair<NodeId, int>, Tally>;
// Fills the tallies whose keys are there, in one pass.
void fill_tallies(Recording& recording, std::optional<int64_t> step, Tallies& tallies);

}  // namespace whynan::inspect
