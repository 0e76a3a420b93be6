#include "whynan/report/html.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <random>

#include "whynan/analysis/history/history.h"
#include "whynan/analysis/tensor_table.h"

namespace whynan {
namespace {

// Sites 2m + 1 and 2m + 2 are the forward and the backward op of module m.
Journal model_of(uint32_t modules) {
  Journal journal;
  for (uint32_t module = 0; module < modules; ++module) {
    journal.add(
        Stack{module + 1, {}, fmt::format("model.decoder.layers.{}.feed_forward.experts.up", module)});
    journal.add(Site{2 * module + 1, module + 1, "addmm"});
    journal.add(Site{2 * module + 2, module + 1, "addmm", Phase::kBackward});
  }
  return journal;
}

using Emit = std::function<void(uint32_t site, int64_t step, double largest)>;

Report report_on(const Journal& journal, int64_t steps, const std::function<void(const Emit&)>& program) {
  Trace trace;
  trace.journals["process"] = {};
  trace.replay = [&](const EventHandler& handle) {
    Event event{.outputs = {{.dtype = DType::kFloat32, .health = {.known = Health::kChecked, .count = 8}}}};
    program([&](uint32_t site, int64_t step, double largest) {
      ++event.sequence;
      event.site = site;
      event.step = step;
      event.outputs[0].health.largest = largest;
      handle(journal, event);
    });
  };
  Report report{.verdict = Verdict::kHealthy, .steps = steps};
  add_history(trace, report);
  return report;
}

double largest_at(const HeatMap& map, size_t row, size_t lane, int64_t position) {
  return map.rows().at(row)[lane].at(position / map.width() - map.first() / map.width()).largest;
}

TEST(HeatMap, EachCellIsTheMaximumOfWhatFellInItInAnyOrder) {
  std::mt19937 random(1);
  for (const int64_t span : {1, 7, 16, 17, 1000, 1'000'000'000}) {
    HeatMap map(16);
    std::vector<std::tuple<size_t, int64_t, double>> added;
    for (int turn = 0; turn < 200; ++turn) {
      const auto [row, position, value] = added.emplace_back(random() % 5, 12345 + random() % span, random());
      map.add(row, false, position, {value});
    }
    map.fold_rows();
    std::map<std::pair<size_t, int64_t>, double> expected;
    for (const auto& [row, position, value] : added) {
      double& largest = expected[{row / 2, position / map.width()}];
      largest = std::max(largest, value);
    }
    for (const auto& [cell, value] : expected)
      EXPECT_EQ(largest_at(map, cell.first, 0, cell.second * map.width()), value);
    for (const HeatMap::Row& row : map.rows()) EXPECT_LE(row[0].size(), 16);
  }
}

TEST(Html, TenThousandStepsOfAHugeModelKeepTheirSpikeInUnderFiveMegabytes) {
  constexpr uint32_t kModules = 16384;
  constexpr uint32_t kSpiking = 9001;
  Report report = report_on(model_of(kModules), 10'000, [](const Emit& emit) {
    for (uint32_t site = 1; site <= 2 * kModules; ++site) emit(site, 0, 1.2345 + site * 1e-5);
    // Enough to fill every cell.
    for (int64_t step = 1; step < 10'000; step += 16) {
      for (uint32_t module = 0; module < kModules; module += 32) {
        emit(2 * module + 1, step, 2);
        emit(2 * module + 2, step, 2);
      }
    }
    emit(2 * kSpiking + 2, 7777, 3e7);
  });
  const History& history = *report.history;
  ASSERT_EQ(history.bands.size(), History::kMaxBands);
  const size_t band = kSpiking / history.bands[0].count;
  EXPECT_EQ(largest_at(history.whole, band, 1, 7777), 3e7);
  EXPECT_EQ(largest_at(history.whole, band, 0, 7777), 2);
  const std::string page = to_html(report);
  EXPECT_LT(page.size(), 5'000'000);
  EXPECT_NE(page.find(fmt::format("layers.{}.", kSpiking)), std::string::npos);
}

TEST(History, LeavesMasksOutOfTheScaleButNotARoundSpike) {
  const Report report = report_on(model_of(3), 10, [](const Emit& emit) {
    for (int64_t step = 0; step < 10; ++step) {
      emit(1, step, 1e4 + static_cast<double>(step));
      emit(1, step, 3);
      emit(3, step, step % 2 == 1 ? info(DType::kFloat32).largest : 5);
      emit(5, step, step == 6 ? 1e6 : 7);
    }
  });
  const HeatMap& map = report.history->whole;
  EXPECT_EQ(largest_at(map, 0, 0, 9), 3);
  EXPECT_EQ(map.rows()[1][0][1].mark, Cell::kMask);
  EXPECT_LT(largest_at(map, 1, 0, 1), 0);
  EXPECT_EQ(largest_at(map, 2, 0, 6), 1e6);
}

TEST(History, StepsWithNoEventsStayEmpty) {
  const Report report = report_on(model_of(1), 100, [](const Emit& emit) {
    for (const int64_t step : {0, 99}) emit(1, step, 4);
  });
  EXPECT_LT(largest_at(report.history->whole, 0, 0, 50), 0);
}

}  // namespace
}  // namespace whynan
