#pragma once

#include "whynan/inspect/page.h"
#include "whynan/inspect/selection.h"

// Each throws Error for a request that it cannot meet.
namespace whynan::inspect {

// What the words of a command set. Each command offers the options that it reads.
struct Request {
  std::string subject;  // a tensor, a node or a file
  Selection selection;
  int64_t limit = 100;  // rows; 0 for all
  std::string slice;
  std::optional<int64_t> nth;
  bool whole = false;
  int depth = 1;
  bool control = false;
  std::string path_pattern;
  int64_t first_line = 1;
  int64_t ops_per_line = 10;

  [[nodiscard]] bool has_room_for(int64_t rows) const { return limit == 0 || rows <= limit; }
};

void list_tensors(Recording& recording, const Request& request, Page& page);
void print_tensor(Recording& recording, const Request& request, Page& page);

void overview(Recording& recording, const Request& request, Page& page);
void list_nodes(Recording& recording, const Request& request, Page& page);
void node_info(Recording& recording, const Request& request, Page& page);
void list_inputs(Recording& recording, const Request& request, Page& page);
void list_outputs(Recording& recording, const Request& request, Page& page);

void list_source(Recording& recording, const Request& request, Page& page);
void print_source(Recording& recording, const Request& request, Page& page);

// The last line of a listing of `total` rows, which says if some were left out.
std::string count_of_listing(const Request& request, int64_t total, std::string_view noun);
// "train.py:13", or nothing.
std::string place_of(const Node& node);

}  // namespace whynan::inspect
