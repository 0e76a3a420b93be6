#include "fuzz/commands.h"

#include "fuzz/targets.h"
#include "whynan/analysis/diff/diff.h"
#include "whynan/analysis/history/history.h"
#include "whynan/analysis/precision/precision.h"
#include "whynan/blame/verdict.h"
#include "whynan/formats/export/export.h"
#include "whynan/formats/import/import.h"
#include "whynan/inspect/interpreter.h"
#include "whynan/report/html.h"
#include "whynan/report/json.h"
#include "whynan/report/terminal.h"
#include "whynan/scan/compare.h"
#include "whynan/scan/scan.h"
#include "whynan/tables/export_tables.h"

namespace whynan::fuzz {
namespace {

namespace fs = std::filesystem;

void explain_run(const fs::path& folder) {
  Trace trace = open_job({folder});
  render(analyse(trace, {.has_all_machines = true}));
}

void report_run(const fs::path& folder) {
  Trace trace = open_job({folder});
  Report report = analyse(trace, {.has_all_machines = true});
  add_history(trace, report);
  add_precision_advice(trace, DType::kFloat16, report);
  render(report);
  to_html(report);
}

// With the run in the subfolder `other`, if there is one.
void diff_run(const fs::path& folder) {
  Trace one = open_job({folder});
  Trace other = open_job({holds_run(folder / "other") ? folder / "other" : folder});
  render(diff_traces(one, other));
}

void export_run(const fs::path& folder) {
  Trace trace = open_trace(folder);
  export_tfdbg2(trace, folder.parent_path() / "tfdbg2");
  export_tensorboard(trace, folder.parent_path() / "tensorboard");
}

void tabulate_run(const fs::path& folder) {
  tables::export_tables({folder}, folder.parent_path() / "tables", [](const auto&...) {});
}

void browse_run(const fs::path& folder) {
  static const std::vector<std::string> kCommands = {"info",     "check",    "lt", "pt #1",
                                                     "li -r #3", "lo -r #1", "ls", "ni #2"};
  inspect_run(folder, kCommands);
}

}  // namespace

void render(const Report& report) {
  to_terminal(report, {.show_ignored = true});
  to_json(report);
}

void use_run(const fs::path& folder, const Input& input) {
  const std::string command = input.empty() ? "" : input[0].name;
  unless_refused([&] {
    if (command == "report") return report_run(folder);
    if (command == "diff") return diff_run(folder);
    if (command == "export") return export_run(folder);
    if (command == "tables") return tabulate_run(folder);
    if (command == "inspect") return browse_run(folder);
    explain_run(folder);
  });
}

void inspect_run(const fs::path& folder, std::span<const std::string> commands) {
  static std::FILE* const kNowhere = std::fopen("/dev/null", "w");
  inspect::Page page(kNowhere, true);
  unless_refused([&] {
    const std::unique_ptr<inspect::Recording> recording = inspect::open_recording(folder);
    for (const std::string& command : commands)
      unless_argument_refused([&] { inspect::interpret(*recording, command, page); });
  });
}

void use_weights(const fs::path& path) {
  unless_refused([&] {
    const Report report = scan_weights(std::array{path}, {.as = DType::kFloat16, .histograms = true});
    render(report);
    if (report.errors.empty()) render(compare_weights(path, path));
  });
}

}  // namespace whynan::fuzz
