#include "whynan/inspect/page.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/report/terminal.h"

namespace whynan::inspect {
namespace {

constexpr size_t kMaxRowsHeld = 10'000;
constexpr size_t kWidestColumn = 72;  // a longer cell pushes its own row aside, and no other

}  // namespace

Page& Page::add(std::string_view text, bool alarming) {
  line_ +=
      alarming && colour_ ? fmt::format("\x1b[1;31m{}\x1b[0m", escape_controls(text)) : escape_controls(text);
  return *this;
}

void Page::end_line() {
  line_.erase(line_.find_last_not_of(' ') + 1);
  line_ += '\n';
  const bool is_written = std::fwrite(line_.data(), 1, line_.size(), stream_) == line_.size();
  line_.clear();
  if (!is_written) throw WriteError(fmt::format("the output cannot be written: {}", std::strerror(errno)));
}

void Table::add(std::vector<std::string> cells, bool alarming) {
  rows_.push_back({std::move(cells), alarming});
  if (rows_.size() == kMaxRowsHeld) flush();
}

void Table::flush() {
  if (rows_.empty()) return;
  std::vector<size_t> widths(headings_.size());
  for (const Row& row : rows_) {
    for (size_t column = 0; column < widths.size(); ++column)
      widths[column] = std::max(widths[column], std::min(row.cells[column].size(), kWidestColumn));
  }
  rows_.insert(rows_.begin(), {headings_});
  for (const Row& row : rows_) {
    for (size_t column = 0; column + 1 < widths.size(); ++column) {
      if (widths[column] > 0)
        page_.add(
            fmt::format("{:{}}  ", row.cells[column], std::max(widths[column], headings_[column].size())));
    }
    page_.add(row.cells.back(), row.alarming).end_line();
  }
  rows_.clear();
}

}  // namespace whynan::inspect
