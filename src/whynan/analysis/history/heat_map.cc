#include "whynan/analysis/history/heat_map.h"

namespace whynan {
namespace {

void add_at(std::vector<Cell>& lane, size_t column, const Cell& cell) {
  if (column >= lane.size()) lane.resize(column + 1);
  lane[column].add(cell);
}

}  // namespace

void HeatMap::add(size_t row, bool is_gradient, int64_t position, const Cell& cell) {
  position = std::max<int64_t>(position, 0);
  if (position < first_ || position > last_) make_room(position);
  if (row >= rows_.size()) rows_.resize(row + 1);
  add_at(rows_[row][is_gradient ? 1 : 0], position / width_ - first_ / width_, cell);
}

void HeatMap::make_room(int64_t position) {
  const int64_t old_width = width_;
  const int64_t old_start = first_ / width_;
  first_ = rows_.empty() ? position : std::min(first_, position);
  last_ = std::max(last_, position);
  while (last_ / width_ - first_ / width_ >= most_columns_) width_ *= 2;
  if (width_ == old_width && first_ / width_ == old_start) return;
  for (Row& row : rows_) {
    for (std::vector<Cell>& lane : row) {
      std::vector<Cell> moved;
      for (int64_t column = 0; column < std::ssize(lane); ++column)
        add_at(moved, (old_start + column) * old_width / width_ - first_ / width_, lane[column]);
      lane = std::move(moved);
    }
  }
}

void HeatMap::fold_rows() {
  std::vector<Row> folded((rows_.size() + 1) / 2);
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (size_t lane = 0; lane < rows_[row].size(); ++lane) {
      for (size_t column = 0; column < rows_[row][lane].size(); ++column)
        add_at(folded[row / 2][lane], column, rows_[row][lane][column]);
    }
  }
  rows_ = std::move(folded);
}

}  // namespace whynan
