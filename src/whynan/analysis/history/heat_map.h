#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace whynan {

// What some outputs held. Cells merge by maximum, so a spike survives any down-sampling.
struct Cell {
  // In rising order of importance. kFinite has no magnitude, and kFlagged is NaN or infinite.
  enum Mark : uint8_t { kNone, kFinite, kMask, kUnblamed, kFlagged, kInfinite, kNan };

  double largest = -1;  // finite magnitude; negative if none was measured
  Mark mark = kNone;

  void add(const Cell& other) {
    largest = std::max(largest, other.largest);
    mark = std::max(mark, other.mark);
  }
};

// Cells by row and position. The columns double in width as needed, so memory does not grow with the
// positions.
class HeatMap {
 public:
  // Forward and gradient. A lane may end early.
  using Row = std::array<std::vector<Cell>, 2>;

  explicit HeatMap(int64_t most_columns) : most_columns_(most_columns) {}

  void add(size_t row, bool is_gradient, int64_t position, const Cell& cell);
  // Makes one row of each two.
  void fold_rows();

  [[nodiscard]] const std::vector<Row>& rows() const { return rows_; }
  // Column 0 starts at the multiple of the width that is not above the first position.
  [[nodiscard]] int64_t width() const { return width_; }
  [[nodiscard]] int64_t first() const { return first_; }
  [[nodiscard]] int64_t last() const { return last_; }

 private:
  void make_room(int64_t position);

  int64_t most_columns_;
  int64_t width_ = 1;
  int64_t first_ = 0;
  int64_t last_ = -1;
  std::vector<Row> rows_;
};

}  // namespace whynan
