#include "whynan/graph/strip.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/cli/commands.h"
#include "whynan/cli/python_schema.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {
namespace {

struct StripOptions {
  std::string in;
  std::string out;
  bool prunes = false;
  std::vector<std::string> kept;
};

int strip(const StripOptions& options) {
  graph::Filter prunable;
  for (const std::string& regex : options.kept) prunable.add(graph::Filter::kNode, false, regex);
  PythonSchema schema;
  ModelFile model(options.in, schema);
  model.choose_output(options.out, ModelFile::Result::kStripped);
  if (options.prunes && !model.is_onnx()) model.learn_ops();
  const int64_t removed = model.naming_file([&] {
    return (model.is_onnx() ? onnx::remove_health_outputs : graph::remove_debug_nodes)(model.graph());
  });
  std::vector<graph::Change> changes;
  if (!model.is_onnx()) changes = graph::strip_checks(model.graph(), options.prunes ? &prunable : nullptr);
  model.save();

  int64_t pruned = 0;
  for (const graph::Change& change : changes) {
    pruned += change.to.empty() ? 1 : 0;
    fmt::print("{}: {} → {}\n", escape_controls(change.node), escape_controls(change.from),
               change.to.empty() ? "removed" : change.to);
  }
  fmt::print("whynan: {}: {} stripped, {} pruned, {} removed\n", escape_controls(options.out),
             counted(std::ssize(changes) - pruned, "check"), counted(pruned, "node"),
             counted(removed, "debug node"));
  return 0;
}

}  // namespace

Action add_strip(CLI::App& app) {
  auto options = std::make_shared<StripOptions>();
  CLI::App& command =
      *app.add_subcommand("strip", "Take assertions, prints, checks and debug nodes out of a model");
  command.add_option("MODEL", options->in, "A .pb, .pbtxt or .onnx file, or a SavedModel's folder")
      ->required();
  command.add_option("-o,--out", options->out, "Where the result goes")->required()->type_name("PATH");
  CLI::Option* prune =
      command.add_flag("--prune", options->prunes, "Also remove the nodes that only they needed");
  command
      .add_option("--keep", options->kept,
                  "Do not prune nodes whose names start with a match, such as those that you fetch")
      ->type_name("REGEX")
      ->allow_extra_args(false)
      ->needs(prune);
  command.footer("Example:\n  whynan strip model.pb -o lean.pb --prune --keep 'logits$'");
  return [options] { return strip(*options); };
}

}  // namespace whynan::cli
