#include "whynan/formats/export/export.h"

#include <fmt/core.h>

#include "whynan/analysis/phrases.h"
#include "whynan/base/error.h"
#include "whynan/cli/child.h"
#include "whynan/cli/commands.h"
#include "whynan/formats/import/import.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {

int export_trace(const ExportOptions& options) {
  if (options.format == "parquet") {
    std::vector<std::string> arguments = options.paths;
    arguments.insert(arguments.begin(), options.out);
    become_python("whynan._parquet", std::move(arguments));
  }
  if (options.paths.size() > 1)
    throw Error(fmt::format("{}: --to {} takes only one folder", options.paths[1], options.format));
  Trace trace = open_trace(options.paths.at(0));
  const int64_t ops = (options.format == "tfdbg2" ? export_tfdbg2 : export_tensorboard)(trace, options.out);
  for (const Gap& gap : trace.damage) fmt::print(stderr, "whynan: left out: {}\n", inert(gap.what));
  if (ops == 0) throw Error(fmt::format("{}: holds no ops to export", trace.folder.string()));
  fmt::print("whynan: exported {}; see them with: tensorboard --logdir {}\n", counted(ops, "op"),
             inert(options.out));
  return 0;
}

}  // namespace whynan::cli
