#include "whynan/report/html.h"

#include <bit>
#include <charconv>
#include <numeric>

#include "whynan/analysis/history/history.h"
#include "whynan/analysis/history/training_history.h"
#include "whynan/analysis/precision/precision.h"
#include "whynan/analysis/tensor_table.h"
#include "whynan/base/source_lines.h"
#include "whynan/blame/phrases.h"
#include "whynan/report/json_values.h"

// Makes the page's data, which page/data.js unpacks.
namespace whynan {
namespace {

using json::Json;
using json::list;
using json::or_null;
using json::strict;

// With the bounds of History and TrainingHistory, these keep the page of any run under 5 MB.
constexpr size_t kMaxFindings = 30;
constexpr size_t kMaxFrames = 40;
constexpr size_t kMaxIgnored = 200;
constexpr size_t kMaxFits = 500;
constexpr size_t kMaxTableBytes = 1'800'000;
constexpr size_t kMaxLabelBytes = 200;

constexpr int64_t kContextLines = 3;
constexpr int kValueBins = 40;
constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

// With no "<", nothing in it can end its script element or open a comment.
std::string text_of(const Json& data) {
  std::string text;
  for (const char letter : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    letter == '<' ? text += "\\u003c" : text += letter;
  }
  return text;
}

std::string label(const std::string& text) {
  return text.size() <= kMaxLabelBytes ? text : text.substr(0, kMaxLabelBytes) + "…";
}

// Six digits are all that the page shows.
Json rounded(double value) {
  std::array<char, 32> digits{};
  const auto [end, error] = std::to_chars(digits.begin(), digits.end(), value, std::chars_format::general, 6);
  std::from_chars(digits.begin(), end, value);
  return strict(value);
}

// Four digits a cell: a double's exponent and ten bits of its fraction, then three bits of the mark.
std::string packed(const std::vector<Cell>& lane) {
  constexpr uint64_t kLargestFinite = (0x7FFU << 10U) - 1;
  constexpr uint64_t kUnmeasured = (1U << 21U) - 1;
  std::string text;
  for (const Cell& cell : lane) {
    const uint64_t finer = std::bit_cast<uint64_t>(std::abs(cell.largest)) >> 41U;
    const uint64_t magnitude = cell.largest < 0 ? kUnmeasured : std::min((finer + 1) / 2, kLargestFinite);
    const uint64_t bits = magnitude << 3U | cell.mark;
    for (const unsigned shift : {18, 12, 6, 0}) text += kDigits[bits >> shift & 63U];
  }
  return text;
}

Json of_map(const HeatMap& map) {
  return {{"first", map.first()},
          {"last", map.last()},
          {"width", map.width()},
          {"rows", list(map.rows(), [](const HeatMap::Row& row) {
             return Json::array({packed(row[0]), packed(row[1])});
           })}};
}

Json of_spot(const Spot& spot) {
  return {{"row", spot.band}, {"lane", spot.is_gradient ? 1 : 0}, {"position", spot.position}};
}

Json of_history(const History& history) {
  return {{"has_steps", history.has_steps},
          {"bands", list(history.bands,
                         [](const Band& band) {
                           return Json::array({label(band.first),
                                               band.count > 1 ? label(band.last) : label(band.source),
                                               band.count});
                         })},
          {"whole", of_map(history.whole)},
          {"close_up", or_null(history.close_up, of_map)},
          {"growth", or_null(history.growth, of_spot)},
          {"fault", or_null(history.fault, of_spot)},
          {"skipped_steps", history.skipped_steps},
          {"loss_scales", list(history.loss_scales, [](const LossScale& scale) {
             return Json::array({scale.step, strict(scale.scale), scale.skipped});
           })}};
}

Json of_point(const TrainingPoint& point) {
  const StepSummary& summary = point.summary;
  return Json::array({summary.step, summary.steps, point.shown, or_null(summary.loss, rounded),
                      or_null(summary.highest_loss, rounded), or_null(summary.gradient_norm, rounded),
                      or_null(summary.rate, rounded), or_null(summary.update_size, rounded)});
}

Json of_curve(const TrainingCurve& curve) {
  return {{"rank", curve.learner.rank},
          {"pid", curve.learner.pid},
          {"optimizer", curve.learner.optimizer},
          {"points", list(curve.points, of_point)}};
}

Json of_parameter(const ParameterRow& row) {
  const ParameterSummary& one = row.summary;
  return Json::array({label(one.name), info(one.dtype).name, row.optimizer, rank_list(row.ranks),
                      one.elements, rounded(one.size), rounded(one.gradient_size), rounded(one.update_size),
                      rounded(one.moved_share), rounded(one.lost_share), rounded(one.largest_step)});
}

Json of_training(const TrainingHistory& training) {
  return {{"axis", list(training.axis,
                        [](const ChartStep& at) {
                          return Json::array({at.step, at.shown});
                        })},
          {"curves", list(training.curves, of_curve)},
          {"all_curves", training.all_curves},
          {"parameters", list(training.parameters, of_parameter)},
          {"all_parameters", training.all_parameters}};
}

// Equal bins, each of which gets its share of the ranges that overlap it.
class Bins {
 public:
  Bins(double low, double high, int count) : low_(low), high_(high), counts_(count) {}

  void add(double from, double to, double count) {
    const double start = place_of(from);
    const double end = std::max(place_of(to), start + 1e-9);
    for (auto bin = static_cast<size_t>(start); bin < counts_.size() && bin < end; ++bin)
      counts_[bin] += count * (std::min(end, bin + 1.0) - std::max<double>(start, bin)) / (end - start);
  }

  // A digit a bin: the square root of its height, rounded up so that a single outlier shows.
  [[nodiscard]] std::string packed() const {
    const double tallest = *std::max_element(counts_.begin(), counts_.end());
    std::string text;
    for (const double count : counts_)
      text += kDigits[count > 0 ? static_cast<size_t>(std::ceil(63 * std::sqrt(count / tallest))) : 0];
    return text;
  }

 private:
  [[nodiscard]] double place_of(double value) const {
    // Halved, since the range itself may overflow.
    const double share = (value / 2 - low_ / 2) / (high_ / 2 - low_ / 2);
    return (std::isnan(share) ? 0.5 : std::clamp(share, 0.0, 1 - 1e-9)) * static_cast<double>(counts_.size());
  }

  double low_;
  double high_;
  std::vector<double> counts_;
};

// By value, and by the power of two of the magnitudes that the buckets tell from zero.
Json of_histogram(const Histogram& histogram, std::optional<int64_t> step) {
  const std::span<const double> limits = bucket_limits();
  if (!std::isfinite(histogram.min) || !std::isfinite(histogram.max) || histogram.min > histogram.max)
    return {};
  Bins values(histogram.min, histogram.max, kValueBins);
  std::vector<std::array<double, 3>> powers;
  double least = INFINITY;
  double most = -INFINITY;
  for (size_t at = 0; at < std::min(histogram.buckets.size(), histogram.counts.size()); ++at) {
    const int64_t bucket = histogram.buckets[at];
    if (bucket < 1 || bucket >= std::ssize(limits) || histogram.counts[at] <= 0) continue;
    const auto count = static_cast<double>(histogram.counts[at]);
    const double from = std::clamp(limits[bucket - 1], histogram.min, histogram.max);
    const double to = std::clamp(limits[bucket], histogram.min, histogram.max);
    values.add(from, to, count);
    if (from == 0 || to == 0) continue;
    const auto [low, high] = std::minmax({std::log2(std::abs(from)), std::log2(std::abs(to))});
    powers.push_back({low, high, count});
    least = std::min(least, std::floor(low));
    most = std::max(most, std::floor(high) + 1);
  }
  if (powers.empty()) least = 0, most = 1;
  Bins magnitudes(least, most, static_cast<int>(most - least));
  for (const auto& [low, high, count] : powers) magnitudes.add(low, high, count);
  return {rounded(histogram.min),  rounded(histogram.max), values.packed(),
          static_cast<int>(least), magnitudes.packed(),    or_null(step)};
}

Json pill_of(const Health& health) {
  const auto if_known = [&](uint32_t fields, const Json& value) {
    return health.knows(fields) ? value : Json();
  };
  const bool is_counted = health.knows(Health::kNonFiniteCounts);
  // -1 for some.
  const auto how_many = [&](bool has, int64_t count) {
    return is_counted ? Json(count) : if_known(Health::kFlags, has ? -1 : 0);
  };
  return {if_known(Health::kCount, health.count),
          how_many(health.has_nan, health.nan),
          how_many(health.has_neg_inf, health.neg_inf),
          how_many(health.has_pos_inf, health.pos_inf),
          if_known(Health::kSignCounts, health.negative),
          if_known(Health::kSignCounts, health.zero),
          if_known(Health::kSignCounts, health.positive),
          if_known(Health::kLargest, rounded(health.largest)),
          if_known(Health::kRange, rounded(health.min)),
          if_known(Health::kRange, rounded(health.max)),
          if_known(Health::kMoments, rounded(health.mean)),
          if_known(Health::kMoments, rounded(std::sqrt(health.variance())))};
}

// Writes rows as arrays, with each text stored once.
class TableWriter {
 public:
  void add(size_t order, const TensorRow& row, const SiteHistory* site) {
    const auto step = site != nullptr ? site->histogram_step : row.step;
    Json cells = {
        order,
        number_of(row.name),
        number_of(row.file),
        number_of(row.op),
        number_of(row.type),
        number_of(row.note),
        static_cast<int>(row.severity),
        or_null(row.shape),
        or_null(row.step),
        pill_of(row.health),
        row.histogram ? of_histogram(*row.histogram, step) : Json(),
        or_null(row.difference, [](const TensorDifference& difference) {
          return Json::array({rounded(difference.largest_absolute), rounded(difference.largest_relative)});
        })};
    if (site != nullptr) {
      cells.push_back(
          {number_of(std::string(name_of(site->phase))), or_null(site->peak, rounded),
           or_null(site->peak_step),
           site->earliest ? of_histogram(site->earliest->histogram, site->earliest->step) : Json()});
    }
    rows_ += (rows_.empty() ? "" : ",") + text_of(cells);
  }

  [[nodiscard]] size_t bytes() const { return rows_.size() + texts_.size(); }
  [[nodiscard]] std::string text() const { return R"({"texts":[)" + texts_ + R"(],"rows":[)" + rows_ + "]}"; }

 private:
  size_t number_of(const std::string& text) {
    const auto [known, is_new] = numbers_.try_emplace(text, numbers_.size());
    if (is_new) texts_ += (texts_.empty() ? "" : ",") + text_of(text);
    return known->second;
  }

  std::unordered_map<std::string, size_t> numbers_;
  std::string texts_;
  std::string rows_;
};

// A file's tensors are all there. A run keeps its first problems and then its largest magnitudes.
std::string table_text(const Report& report) {
  TableWriter writer;
  if (!report.tensors) return writer.text();
  const std::vector<TensorRow>& rows = report.tensors->rows;
  std::vector<size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  const History* history =
      report.history && report.history->sites.size() == rows.size() ? report.history.get() : nullptr;
  if (history != nullptr) {
    const auto merit = [&](size_t at) {
      return rows[at].severity != Severity::kNone ? INFINITY : history->sites[at].peak.value_or(0);
    };
    std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return merit(a) > merit(b); });
  }
  for (const size_t at : order) {
    if (history != nullptr && writer.bytes() > kMaxTableBytes) break;
    writer.add(at, rows[at], history != nullptr ? &history->sites[at] : nullptr);
  }
  return writer.text();
}

// The lines around a frame if its file has not changed, else the recorded one.
Json excerpt_of(const Frame& frame, const History* history) {
  if (frame.source.empty()) return {};
  std::map<int64_t, std::string> recorded;
  if (history != nullptr && history->lines.contains(frame.file)) recorded = history->lines.at(frame.file);
  recorded[frame.line] = frame.source;
  const std::vector<std::string> lines = unchanged_source(frame.file, recorded);
  if (lines.empty()) return {{"first", frame.line}, {"lines", Json::array({frame.source})}};
  const int64_t first = std::max<int64_t>(frame.line - kContextLines, 1);
  const int64_t last = std::min(frame.line + kContextLines, std::ssize(lines));
  return {{"first", first},
          {"lines", list(std::vector(lines.begin() + first - 1, lines.begin() + last), label)}};
}

std::string source_at(const Stop& stop, const History* history) {
  if (history == nullptr || !history->lines.contains(stop.file)) return "";
  const std::map<int64_t, std::string>& lines = history->lines.at(stop.file);
  return lines.contains(stop.line) ? label(lines.at(stop.line)) : "";
}

void add_sources(const Finding& finding, const History* history, Json& data) {
  const Frame* own = finding.stack.user_frame();
  data["names_node"] = finding.stack.names_node();
  data["is_of_training"] = finding.is_of_training;
  data["own_frame"] = own != nullptr ? Json(own - finding.stack.frames.data()) : Json();
  data["excerpt"] = own != nullptr ? excerpt_of(*own, history) : Json();
  for (size_t at = 0; at < finding.path.size(); ++at)
    data["path"][at]["source"] = source_at(finding.path[at], history);
}

template <class T>
void keep_first(std::vector<T>& items, size_t most) {
  if (items.size() > most) items.resize(most);
}

Report abridged(Report report) {
  keep_first(report.findings, kMaxFindings);
  for (Finding& finding : report.findings) keep_first(finding.stack.frames, kMaxFrames);
  keep_first(report.ignored, kMaxIgnored);
  keep_first(report.module_errors, kMaxFits);
  for (Ignored& source : report.ignored) {
    if (const Frame* own = source.stack.user_frame()) source.stack.frames = std::vector{*own};
  }
  if (report.precision) {
    auto advice = std::make_shared<PrecisionAdvice>(*report.precision);
    keep_first(advice->fits, kMaxFits);
    keep_first(advice->keep, kMaxFits);
    if (advice->ranking) keep_first(advice->ranking->modules, kMaxFits);
    keep_first(advice->keep_backward, kMaxFits);
    report.precision = std::move(advice);
  }
  report.tensors.reset();
  return report;
}

}  // namespace

std::string to_html(const Report& report) {
  const Report shown = abridged(report);
  Json data = json::of_report(shown);
  for (size_t at = 0; at < shown.findings.size(); ++at)
    add_sources(shown.findings[at], report.history.get(), data["findings"][at]);
  data["totals"] = {{"findings", report.findings.size()},
                    {"ignored", report.ignored.size()},
                    {"module_errors", report.module_errors.size()},
                    {"fits", report.precision ? report.precision->fits.size() : 0},
                    {"keep", report.precision ? report.precision->keep.size() : 0},
                    {"rows", report.tensors ? report.tensors->rows.size() : 0}};
  if (report.history) data["history"] = of_history(*report.history);
  if (report.training) data["training"] = of_training(*report.training);
  return std::string(kPageStart) + "[" + text_of(data) + "," + table_text(report) + "]" +
         std::string(kPageEnd);
}

bool is_html_report(std::string_view text) {
  constexpr size_t kHeadBytes = 1024;
  return text.starts_with("<!doctype html>") &&
         text.substr(0, kHeadBytes).find("<title>whynan</title>") != std::string_view::npos &&
         text.find(R"(<script type="application/json" id="data">[{"verdict":)") != std::string_view::npos;
}

}  // namespace whynan
