#include "whynan/report/terminal_tables.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/report/terminal.h"

namespace whynan::terminal {
namespace {

constexpr int64_t kPillCells = 12;
// Of the fits that lose nothing, only the tightest are listed.
constexpr size_t kFewestFits = 5;
constexpr size_t kMaxFlushedFits = 20;

struct PillClass {
  char mark;
  std::string_view name;
  std::string_view style;
  int64_t Health::*count;
  bool is_finite;
};
constexpr std::array<PillClass, 6> kPillClasses = {{{'N', "NaN", "1;97;41", &Health::nan, false},
                                                    {'<', "-inf", "30;43", &Health::neg_inf, false},
                                                    {'-', "negative", "97;44", &Health::negative, true},
                                                    {'0', "zero", "97;100", &Health::zero, true},
                                                    {'+', "positive", "30;46", &Health::positive, true},
                                                    {'>', "+inf", "97;45", &Health::pos_inf, false}}};

// A cell for each twelfth of the values, and at least one for each kind that is not finite.
std::string pill(const Health& health, bool colour) {
  if (!health.knows(Health::kCount | Health::kNonFiniteCounts | Health::kSignCounts) || health.count <= 0)
    return std::string(kPillCells, ' ');
  std::array<size_t, kPillClasses.size()> cells{};
  std::array<double, kPillClasses.size()> owed{};
  int64_t left = kPillCells;
  for (size_t i = 0; i < cells.size(); ++i) {
    const int64_t count = health.*kPillClasses[i].count;
    cells[i] = count > 0 && !kPillClasses[i].is_finite ? 1 : 0;
    left -= static_cast<int64_t>(cells[i]);
    owed[i] = static_cast<double>(count) / static_cast<double>(health.count) * kPillCells -
              static_cast<double>(cells[i]);
  }
  for (; left > 0; --left) {
    const auto neediest = static_cast<size_t>(std::max_element(owed.begin(), owed.end()) - owed.begin());
    ++cells[neediest];
    --owed[neediest];
  }
  std::string text;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i] > 0)
      text += styled(kPillClasses[i].style, std::string(cells[i], kPillClasses[i].mark), colour);
  }
  return text;
}

std::string pill_legend(bool colour) {
  std::string text;
  for (const PillClass& kind : kPillClasses)
    text +=
        fmt::format("  {} {}", styled(kind.style, {&kind.mark, 1}, colour), styled(kDim, kind.name, colour));
  return text + "\n";
}

// Aligned columns, of which those with no text are left out.
class Grid {
 public:
  // `sides` has '<' or '>' for each column.
  Grid(std::string_view sides, std::initializer_list<std::string_view> titles, bool colour)
      : sides_(sides), widths_(sides.size()), colour_(colour) {
    for (const std::string_view title : titles) add(title, kDim);
    std::fill(widths_.begin(), widths_.end(), 0);
  }

  void add(std::string_view text, std::string_view style = "") {
    std::string shown = escape_controls(text);
    const auto width =
        std::count_if(shown.begin(), shown.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
    const bool is_plain = !colour_ || style.empty() || text.empty();
    add_drawn(is_plain ? std::move(shown) : styled(style, text, true), width);
  }

  void add_drawn(std::string text, int64_t width) {
    // One long name must not widen every line.
    constexpr int64_t kWidestColumn = 80;
    int64_t& widest = widths_[cells_.size() % sides_.size()];
    widest = std::max(widest, std::min(width, kWidestColumn));
    cells_.push_back({std::move(text), width});
  }

  [[nodiscard]] std::string lines() const {
    std::string text;
    for (size_t start = 0; start < cells_.size(); start += sides_.size()) {
      for (size_t column = 0; column < sides_.size(); ++column) {
        if (widths_[column] == 0) continue;
        const Cell& cell = cells_[start + column];
        const auto padding = static_cast<size_t>(
            std::max<int64_t>(std::max(widths_[column], cells_[column].width) - cell.width, 0));
        const bool is_right = sides_[column] == '>';
        text.append(2 + (is_right ? padding : 0), ' ').append(cell.text).append(is_right ? 0 : padding, ' ');
      }
      text.resize(text.find_last_not_of(' ') + 1);
      text += '\n';
    }
    return text;
  }

 private:
  struct Cell {
    std::string text;
    int64_t width;
  };

  std::string_view sides_;
  std::vector<int64_t> widths_;
  std::vector<Cell> cells_;
  bool colour_;
};

// How much of the start of every row's file is the same folder; all of it, if there is only one file.
size_t shared_folder(const std::vector<TensorRow>& rows) {
  std::string_view shared = rows[0].file;
  bool is_one_file = true;
  for (const TensorRow& row : rows) {
    is_one_file &= row.file == rows[0].file;
    const auto end = std::mismatch(shared.begin(), shared.end(), row.file.begin(), row.file.end()).first;
    shared = shared.substr(0, static_cast<size_t>(end - shared.begin()));
  }
  return is_one_file && rows[0].op.empty() ? shared.size() : shared.rfind('/') + 1;
}

void add_statistics(const Health& health, Grid& grid) {
  const bool has_values = health.knows(Health::kRange | Health::kMoments) && health.finite() > 0;
  for (const double value : {health.min, health.max, health.mean, std::sqrt(health.variance())})
    grid.add(has_values ? number(value) : "");
}

void add_errors(const std::optional<TensorDifference>& difference, Grid& grid) {
  const auto add = [&](double error, const std::optional<Shape>& index) {
    grid.add(difference ? number(error) : "");
    grid.add(index ? subscript(*index) : "", kDim);
  };
  const TensorDifference& errors = difference.value_or(TensorDifference());
  add(errors.largest_absolute, errors.absolute_index);
  add(errors.largest_relative, errors.relative_index);
}

std::string ranking_lines(const ErrorRanking& ranking, bool colour) {
  std::string text =
      fmt::format("the value at {} would be {} off", escape_controls(ranking.result), percent(ranking.error));
  if (ranking.kept > 0)
    text += fmt::format(", and {} with {} kept wide", percent(ranking.error_after),
                        counted(ranking.kept, "module"));
  Grid grid("<>", {"name", "error if only it is narrow"}, colour);
  const size_t shown = std::min(ranking.modules.size(), static_cast<size_t>(ranking.kept) + kFewestFits);
  for (size_t index = 0; index < shown; ++index) {
    grid.add(ranking.modules[index].name, std::cmp_less(index, ranking.kept) ? kBold : "");
    grid.add(percent(ranking.modules[index].error));
  }
  return text + "\n" + grid.lines();
}

}  // namespace

std::string styled(std::string_view style, std::string_view text, bool colour) {
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", style, escape_controls(text)) : escape_controls(text);
}

std::string tensor_lines(const TensorTable& table, Subject subject, bool colour) {
  if (table.rows.empty()) return "";
  const bool is_diff = subject == Subject::kDiff;
  Grid grid =
      is_diff
          ? Grid("<<<<<<><><<<",
                 {"", "health of B", "tensor", "op", "type", "shape", "abs error", "at", "rel error", "at",
                  "file", "note"},
                 colour)
          : Grid("<<<<<<>>>><<",
                 {"", "health", "tensor", "op", "type", "shape", "min", "max", "mean", "std", "file", "note"},
                 colour);
  const size_t folder = shared_folder(table.rows);
  for (const TensorRow& row : table.rows) {
    const bool is_fault = row.severity == Severity::kFault;
    const bool is_fine = row.severity == Severity::kNone;
    const std::string_view style = is_fine ? kDim : is_fault ? kRed : kYellow;
    grid.add(is_fine ? "" : is_fault ? "FAULT" : "WARN", style);
    grid.add_drawn(pill(row.health, colour), kPillCells);
    grid.add(row.name, is_fine ? "" : kBold);
    grid.add(row.op);
    grid.add(row.type);
    grid.add(!row.shape ? "" : row.shape->empty() ? "scalar" : fmt::format("{}", fmt::join(*row.shape, "×")));
    is_diff ? add_errors(row.difference, grid) : add_statistics(row.health, grid);
    grid.add(std::string_view(row.file).substr(folder), kDim);
    grid.add(row.note, style);
  }
  return grid.lines() + pill_legend(colour) + "\n";
}

std::string precision_lines(const PrecisionAdvice& advice, bool colour) {
  const auto overflows = [](const Fit& fit) {
    return fit.overflowing ? *fit.overflowing > 0 : fit.headroom < 1 && !fit.inherited;
  };
  const auto flushes = [](const Fit& fit) { return fit.flushed.value_or(0) > 0; };
  const auto flushed_share = [](const Fit* fit) {
    return static_cast<double>(fit->flushed.value_or(0)) /
           static_cast<double>(std::max<int64_t>(fit->elements, 1));
  };
  std::vector<const Fit*> listed;
  std::vector<const Fit*> flushing;
  for (const Fit& fit : advice.fits) {
    if (overflows(fit) || (!fit.inherited && listed.size() < kFewestFits)) {
      listed.push_back(&fit);
    } else if (flushes(fit)) {
      flushing.push_back(&fit);
    }
  }
  std::stable_sort(flushing.begin(), flushing.end(),
                   [&](const Fit* a, const Fit* b) { return flushed_share(a) > flushed_share(b); });
  flushing.resize(std::min(flushing.size(), kMaxFlushedFits));
  listed.insert(listed.end(), flushing.begin(), flushing.end());

  const DTypeInfo& type = info(advice.target);
  std::string text = fmt::format("as {}, which ends at {}: {} of {} would overflow",
                                 styled(kBold, type.name, colour), number(type.largest),
                                 grouped(std::count_if(advice.fits.begin(), advice.fits.end(), overflows)),
                                 grouped(std::ssize(advice.fits)));
  if (const int64_t count = std::count_if(advice.fits.begin(), advice.fits.end(), flushes); count > 0)
    text += fmt::format(", and {} would flush some values to zero", grouped(count));
  if (const auto count = std::count_if(advice.fits.begin(), advice.fits.end(), std::mem_fn(&Fit::inherited));
      count > 0)
    text += fmt::format(", and {} more would pass those values on", grouped(count));
  text += "\n";
  Grid grid("<>>>>", {"name", "largest", "headroom", "overflow", "flush to 0"}, colour);
  for (const Fit* fit : listed) {
    const auto share = [&](int64_t count) {
      return count == 0 ? "" : fmt::format("{} of {}", grouped(count), grouped(fit->elements));
    };
    grid.add((fit->phase == Phase::kBackward ? "backward of " : "") + fit->name,
             overflows(*fit) ? kBold : "");
    grid.add(number(fit->largest));
    grid.add(std::isinf(fit->headroom) ? "any" : number(fit->headroom) + "×", overflows(*fit) ? kRed : "");
    grid.add(share(fit->overflowing.value_or(0)));
    grid.add(share(fit->flushed.value_or(0)));
  }
  if (!listed.empty()) text += grid.lines();
  if (const size_t rest = advice.fits.size() - listed.size(); rest > 0)
    text += "  " +
            styled(kDim, fmt::format("and {} more (--json)", grouped(static_cast<int64_t>(rest))), colour) +
            "\n";
  if (advice.ranking) text += ranking_lines(*advice.ranking, colour);
  if (!advice.keep.empty()) text += "keep in float32:\n";
  for (const std::string& name : advice.keep) text += "  " + escape_controls(name) + "\n";
  if (!advice.keep_backward.empty()) text += "keep in float32 for the gradients, or scale the loss down:\n";
  for (const std::string& name : advice.keep_backward) text += "  " + escape_controls(name) + "\n";
  return text + "\n";
}

}  // namespace whynan::terminal
