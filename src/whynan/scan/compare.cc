#include "whynan/scan/compare.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/blame/phrases.h"
#include "whynan/scan/distance.h"
#include "whynan/scan/ledger.h"

namespace whynan::scan {
namespace {

namespace fs = std::filesystem;
using fmt::format;
using weights::StoredTensor;

struct Side {
  fs::path path;
  std::vector<StoredTensor> tensors;
  bool is_whole = true;  // every file could be read
  std::string prefix;    // that its keys have, and the other side's lack

  [[nodiscard]] std::string_view key_of(const StoredTensor& tensor) const {
    return std::string_view(tensor.key).substr(tensor.key.starts_with(prefix) ? prefix.size() : 0);
  }
  [[nodiscard]] bool is_bare_array() const { return !tensors[0].is_named && tensors[0].file == path; }
  [[nodiscard]] fs::path place_of(const StoredTensor& tensor) const {
    return tensor.file.lexically_relative(path);
  }
};

// Either may be null.
using Pair = std::pair<const StoredTensor*, const StoredTensor*>;

// The prefix, such as "module.", without which most keys of `longer` are keys of `shorter`. It is empty if
// they share a key as they are.
std::string find_prefix(const Side& longer, const Side& shorter) {
  constexpr int kMaxLevels = 4;
  std::unordered_set<std::string_view> keys;
  for (const StoredTensor& tensor : shorter.tensors) keys.insert(tensor.key);
  std::map<std::string_view, size_t> votes;
  for (const StoredTensor& tensor : longer.tensors) {
    const std::string_view key = tensor.key;
    if (keys.contains(key)) return "";
    size_t cut = 0;
    for (int level = 0; level < kMaxLevels && (cut = key.find_first_of("./", cut) + 1) != 0; ++level) {
      if (keys.contains(key.substr(cut))) ++votes[key.substr(0, cut)];
    }
  }
  const auto best = std::max_element(votes.begin(), votes.end(),
                                     [](const auto& x, const auto& y) { return x.second < y.second; });
  return best != votes.end() && best->second * 2 > keys.size() ? std::string(best->first) : "";
}

// A key that a folder holds more than once is paired by its file: by its path, or else by its folder.
void pair_repeated(const Side& a, const Side& b, std::vector<const StoredTensor*> in_a,
                   std::vector<const StoredTensor*> in_b, std::vector<Pair>& pairs) {
  for (const bool by_folder : {false, true}) {
    const auto place = [&](const Side& side, const StoredTensor* tensor) {
      return by_folder ? side.place_of(*tensor).parent_path() : side.place_of(*tensor);
    };
    std::multimap<fs::path, const StoredTensor**> unpaired;
    for (const StoredTensor*& tensor : in_b) unpaired.emplace(place(b, tensor), &tensor);
    for (const StoredTensor*& tensor : in_a) {
      const auto [match, end] = unpaired.equal_range(place(a, tensor));
      if (match == end) continue;
      pairs.emplace_back(std::exchange(tensor, nullptr), std::exchange(*match->second, nullptr));
      unpaired.erase(match);
    }
    std::erase(in_a, nullptr);
    std::erase(in_b, nullptr);
  }
  for (const StoredTensor* tensor : in_a) pairs.emplace_back(tensor, nullptr);
  for (const StoredTensor* tensor : in_b) pairs.emplace_back(nullptr, tensor);
}

std::vector<Pair> pair_up(const Side& a, const Side& b) {
  if (a.tensors.size() == 1 && b.tensors.size() == 1 && (a.is_bare_array() || b.is_bare_array()))
    return {{a.tensors.data(), b.tensors.data()}};
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<std::array<std::vector<const StoredTensor*>, 2>> groups;
  for (const Side* side : {&a, &b}) {
    for (const StoredTensor& tensor : side->tensors) {
      const auto [entry, is_new] = numbers.try_emplace(side->key_of(tensor), groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second][side == &a ? 0 : 1].push_back(&tensor);
    }
  }
  std::vector<Pair> pairs;
  for (const auto& [in_a, in_b] : groups) {
    // One checkpoint against a folder that holds it in several formats is compared with each.
    if (std::min(in_a.size(), in_b.size()) != 1) {
      pair_repeated(a, b, in_a, in_b, pairs);
      continue;
    }
    for (const StoredTensor* from_a : in_a) {
      for (const StoredTensor* from_b : in_b) pairs.emplace_back(from_a, from_b);
    }
  }
  return pairs;
}

std::string shape_text(const Shape& shape) { return format("[{}]", fmt::join(shape, ", ")); }

class Comparison {
 public:
  Comparison(const fs::path& a, const fs::path& b, std::optional<double> rtol, std::optional<double> atol)
      : a_(open(a)), b_(open(b)), rtol_(rtol), atol_(atol) {
    a_.prefix = find_prefix(a_, b_);
    if (a_.prefix.empty()) b_.prefix = find_prefix(b_, a_);
  }

  Report run() && {
    Report& report = ledger_.report;
    report.trace = format("{}, {}", a_.path.string(), b_.path.string());
    if (!a_.tensors.empty() && !b_.tensors.empty()) {
      for (const auto& [a, b] : pair_up(a_, b_)) {
        const StoredTensor& shown = b != nullptr ? *b : *a;
        TensorRow row = row_for(shown);
        try {
          if (a != nullptr && b != nullptr) {
            compare(*a, *b, row);
          } else {
            add_missing(shown, b == nullptr, row);
          }
          ledger_.rows.push_back(std::move(row));
        } catch (const Error& error) {
          report.errors.emplace_back(error.what());
        }
      }
    }
    ledger_.add_gap("quantised tensors, of which only the block scales were compared", only_scales_, true);
    ledger_.add_gap("quantised tensors, which cannot be compared with another type", not_compared_, true);
    report.summary = summary();
    return std::move(ledger_).close();
  }

 private:
  Side open(const fs::path& path) {
    std::vector<std::string>& errors = ledger_.report.errors;
    const size_t errors_before = errors.size();
    Side side{path, ledger_.open(path)};
    if (side.tensors.empty() && errors.size() == errors_before)
      errors.push_back(path.string() + ": holds no tensor to compare");
    side.is_whole = errors.size() == errors_before;
    return side;
  }

  void add_missing(const StoredTensor& tensor, bool is_in_a, TensorRow& row) {
    const Side& lacking = is_in_a ? b_ : a_;
    if (!lacking.is_whole) {
      row.note = "not in what could be read of " + lacking.path.string();
      return;
    }
    ++missing_;
    ledger_.add_problem(tensor,
                        {.cause = "missing-key",
                         .note = is_in_a ? "only in A" : "only in B",
                         .harm = format("{} is missing from {}", tensor.key, lacking.path.string()),
                         .explanation = format("{} is in {}, and not in {}", tensor.key, tensor.file.string(),
                                               lacking.path.string()),
                         .fix = "check that it was not renamed, or dropped as a tied weight"},
                        row);
  }

  void compare(const StoredTensor& a, const StoredTensor& b, TensorRow& row) {
    if (a.type != b.type) row.type = format("{} → {}", a.type, b.type);
    const auto is_complex = [](const StoredTensor& tensor) {
      return info(tensor.dtype).kind == DTypeKind::kComplex;
    };
    if (a.shape != b.shape || is_complex(a) != is_complex(b)) return add_mismatch(a, b, row);
    if ((a.is_quantised || b.is_quantised) && a.type != b.type) {
      ++not_compared_;
      row.note = "not compared";
      return;
    }
    Tolerance tolerance = tolerance_for(a.dtype, b.dtype);
    tolerance = {rtol_.value_or(tolerance.relative), atol_.value_or(tolerance.absolute)};
    const Distance distance = measure(a, b, tolerance);
    const auto index = [&](int64_t position) {
      return index_of_value(b.shape, position, distance.health.count);
    };
    ++compared_;
    row.health = distance.health;
    TensorDifference& difference =
        row.difference.emplace(TensorDifference{distance.absolute.error, distance.relative.error});
    if (distance.absolute.error > 0) {
      difference.absolute_index = index(distance.absolute.position);
      difference.relative_index = index(distance.relative.position);
    }
    if (distance.beyond > 0) {
      add_difference(b, distance, tolerance, {index(distance.first_beyond), distance.first_b}, row);
    } else if (a.is_quantised && !are_same_bytes(a.file, b.file)) {
      ++only_scales_;
      row.note = "only the block scales were compared";
    } else if (distance.absolute.error == 0) {
      ++equal_;
      if (row.health.has_nan) row.note = "NaN in both";
    }
  }

  void add_mismatch(const StoredTensor& a, const StoredTensor& b, TensorRow& row) {
    ++compared_;
    ++differing_;
    ledger_.add_problem(
        b,
        {.cause = "shape-mismatch",
         .note = format("{} {} in A", a.type, shape_text(a.shape)),
         .harm = format("{} has another shape", b.key),
         .explanation = format("{} is {} {} in {}, and {} {} in {}", b.key, a.type, shape_text(a.shape),
                               a.file.string(), b.type, shape_text(b.shape), b.file.string()),
         .fix = "check the two models' configurations, and whether a conversion transposes or pads it"},
        row);
  }

  void add_difference(const StoredTensor& b, const Distance& distance, Tolerance tolerance,
                      const Located& first, TensorRow& row) {
    ++differing_;
    const auto precise = [](double value) {
      return std::isfinite(value) ? format("{:.8g}", value) : number(value);
    };
    const std::string share = share_text(distance.beyond, distance.health.count);
    ledger_.add_problem(
        b,
        {.cause = "values-differ",
         .note = first.index.empty() ? "differs"
                                     : format("{} differ, first at {}", share, subscript(first.index)),
         .harm = format("{} differs", b.key),
         .explanation =
             format("{}{} is {} in A and {} in B; {} values are beyond rtol {} and atol {}",
                    b.is_quantised ? "the scale of the block at " : "", element_name(b, first.index),
                    precise(distance.first_a), precise(distance.first_b), share, number(tolerance.relative),
                    number(tolerance.absolute)),
         .fix = "check what wrote B; if the difference is expected, allow it with --rtol and --atol",
         .first = first,
         .count = distance.beyond},
        row);
  }

  bool are_same_bytes(const fs::path& a, const fs::path& b) {
    const auto [entry, is_new] = same_files_.try_emplace({a, b});
    if (is_new) entry->second = MappedFile(a).bytes() == MappedFile(b).bytes();
    return entry->second;
  }

  [[nodiscard]] std::string summary() const {
    if (ledger_.rows.empty()) return "no tensor was compared";
    std::vector<std::string> parts;
    const int64_t close = compared_ - equal_ - differing_ - only_scales_;
    for (const auto& [count, what] :
         {std::pair{differing_, "different"}, {close, "within tolerance"}, {equal_, "equal"}}) {
      if (count > 0) parts.push_back(format("{} {}", grouped(count), what));
    }
    std::string text = format("{} compared{}{}", counted(compared_, "tensor"), parts.empty() ? "" : ": ",
                              fmt::join(parts, ", "));
    if (missing_ > 0) text += format("; {} on one side only", counted(missing_, "key"));
    if (const std::string prefix = a_.prefix + b_.prefix; !prefix.empty())
      text += format("; the keys of {} were taken without \"{}\"", a_.prefix.empty() ? "B" : "A", prefix);
    return text;
  }

  Ledger ledger_{Subject::kDiff};
  Side a_;
  Side b_;
  std::optional<double> rtol_;
  std::optional<double> atol_;
  std::map<std::pair<fs::path, fs::path>, bool> same_files_;
  int64_t compared_ = 0;
  int64_t equal_ = 0;
  int64_t differing_ = 0;
  int64_t missing_ = 0;
  int64_t only_scales_ = 0;
  int64_t not_compared_ = 0;
};

}  // namespace
}  // namespace whynan::scan

whynan::Report whynan::compare_weights(const std::filesystem::path& a, const std::filesystem::path& b,
                                       std::optional<double> rtol, std::optional<double> atol) {
  return scan::Comparison(a, b, rtol, atol).run();
}
