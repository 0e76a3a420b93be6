#include "whynan/graph/instrument.h"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "whynan/base/escape_controls.h"
#include "whynan/blame/phrases.h"
#include "whynan/cli/commands.h"
#include "whynan/cli/python_schema.h"
#include "whynan/debug_ops/op_spec.h"
#include "whynan/debug_ops/sinks.h"
#include "whynan/formats/onnx/onnx.h"
#include "whynan/formats/tf_graph/tf_graph.h"
#include "whynan/graph/strip.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {
namespace {

using graph::Filter;

struct FilterFlag {
  std::string_view name;
  Filter::Field field;
  bool allows;
  std::string_view help;
};

constexpr std::array kFilterFlags = {
    FilterFlag{"--node", Filter::kNode, true, "Watch only nodes whose names start with a match"},
    FilterFlag{"--op", Filter::kOp, true, "The same for op types"},
    FilterFlag{"--dtype", Filter::kDType, true, "The same for dtypes, such as float32"},
    FilterFlag{"--skip-node", Filter::kNode, false, "Leave out nodes whose names start with a match"},
    FilterFlag{"--skip-op", Filter::kOp, false, "The same for op types"},
    FilterFlag{"--skip-dtype", Filter::kDType, false, "The same for dtypes"},
};

constexpr std::string_view kDefaultUrl = "file://whynan-dump";

struct InstrumentOptions {
  std::string in;
  std::string out;
  std::array<std::vector<std::string>, kFilterFlags.size()> regexes;
  std::string watches;
  std::vector<std::string> debug_ops;
  std::vector<std::string> urls;
  bool tolerates_failures = false;
  bool tf_names = false;
};

std::vector<graph::Watch> watches_of(const InstrumentOptions& options, TensorFlowSchema& schema) {
  std::vector<tf::TensorWatch> given = {
      {{"*", -1, {}, options.urls.empty() ? std::vector{std::string(kDefaultUrl)} : options.urls},
       options.debug_ops.empty() ? std::vector<std::string>{"DebugIdentity"} : options.debug_ops}};
  if (!options.watches.empty())
    given = tf::read_debug_options(MappedFile(schema.to_binary("DebugOptions", options.watches)).bytes());
  std::vector<graph::Watch> watches;
  for (auto& [watch, specs] : given) {
    for (const std::string& text : specs) {
      tfdbg::OpSpec spec = tfdbg::parse_op_spec(text, watch.node == "*" ? "" : watch.node);
      watch.ops.push_back({std::move(spec.name), std::move(spec.attributes)});
    }
    for (const std::string& url : watch.urls) {
      if (!url.starts_with("grpc://")) tfdbg::folder_of(url);  // for its error
    }
    watch.tolerates_failures = watch.tolerates_failures || options.tolerates_failures;
    watches.push_back(std::move(watch));
  }
  return watches;
}

graph::Selection selection_of(const InstrumentOptions& options, TensorFlowSchema& schema) {
  Filter filter;
  for (size_t flag = 0; flag < kFilterFlags.size(); ++flag) {
    for (const std::string& regex : options.regexes[flag])
      filter.add(kFilterFlags[flag].field, kFilterFlags[flag].allows, regex);
  }
  try {
    return {watches_of(options, schema), std::move(filter)};
  } catch (const std::invalid_argument& error) {
    throw Error(options.watches.empty() ? error.what() : options.watches + ": " + error.what());
  }
}

int instrument(const InstrumentOptions& options) {
  PythonSchema schema;
  graph::Selection selection = selection_of(options, schema);
  ModelFile model(options.in, schema);
  model.choose_output(options.out, ModelFile::Result::kInstrumented, {options.watches});
  model.learn_ops();
  const int64_t watched = model.naming_file([&] {
    if (graph::has_debug_nodes(model.graph()))
      throw Error("it is instrumented already; `whynan strip` undoes that");
    if (!model.is_onnx())
      return (options.tf_names ? graph::instrument_as_runtime : graph::instrument)(model.graph(), selection);
    if (options.tf_names || !options.debug_ops.empty() || !options.urls.empty())
      throw Error("an ONNX model gets health outputs, and so takes no --debug-op, --url or --tf-names");
    return onnx::add_health_outputs(model.graph(), selection);
  });
  model.save();
  for (const std::string& warning : selection.warnings())
    fmt::print(stderr, "whynan: warning: {}\n", escape_controls(warning));
  const auto is_gated = [](const std::string& spec) {
    return tfdbg::parse_op_spec(spec).text().find("gated_grpc=true") != std::string::npos;
  };
  if (!options.tf_names && std::any_of(options.debug_ops.begin(), options.debug_ops.end(), is_gated))
    fmt::print(stderr,
               "whynan: warning: a gated op in a file stays off for grpc://, since only a session's own "
               "watches ask the server\n");
  if (watched == 0) fmt::print(stderr, "whynan: warning: no tensor was selected\n");
  fmt::print("whynan: {} watches {}{}\n", escape_controls(options.out), counted(watched, "tensor"),
             model.is_onnx() ? fmt::format("; the outputs that end in {} count elements, -inf, +inf and NaN",
                                           onnx::kHealthSuffix)
             : options.urls.empty() && options.watches.empty() ? fmt::format(", and dumps to {}", kDefaultUrl)
                                                               : "");
  return 0;
}

}  // namespace

Action add_instrument(CLI::App& app) {
  auto options = std::make_shared<InstrumentOptions>();
  CLI::App& command =
      *app.add_subcommand("instrument", "Add debug nodes to a GraphDef, SavedModel or ONNX model");
  command.add_option("MODEL", options->in, "A .pb, .pbtxt or .onnx file, or a SavedModel's folder")
      ->required();
  command.add_option("-o,--out", options->out, "Where the result goes")->required()->type_name("PATH");
  CLI::Option* watches =
      command.add_option("--watches", options->watches, "Take the watches from a text DebugOptions")
          ->type_name("FILE");
  const auto add_repeated = [&](std::string_view name, std::vector<std::string>& values,
                                std::string_view help) {
    return command.add_option(std::string(name), values, std::string(help))
        ->allow_extra_args(false)
        ->excludes(watches);
  };
  for (size_t flag = 0; flag < kFilterFlags.size(); ++flag)
    add_repeated(kFilterFlags[flag].name, options->regexes[flag], kFilterFlags[flag].help)
        ->type_name("REGEX");
  add_repeated("--debug-op", options->debug_ops, "A debug op, with any attributes (default: DebugIdentity)")
      ->type_name("SPEC");
  add_repeated("--url", options->urls,
               fmt::format("file://FOLDER or grpc://HOST:PORT (default: {})", kDefaultUrl))
      ->type_name("URL");
  command.add_flag("--tolerate-failures", options->tolerates_failures,
                   "Skip the tensors that a debug op cannot take");
  command.add_flag("--tf-names", options->tf_names,
                   "Make the __copy_ and __dbg_ nodes of TensorFlow's runtime, which it will not load");
  command.footer(
      "The regexes, --debug-op and --url may repeat.\n\nExample:\n  whynan instrument model.pb -o watched.pb "
      "--dtype float32 \\\n"
      "    --debug-op 'DebugNumericSummary(mute_if_healthy=true)' --url file://dump");
  return [options] { return instrument(*options); };
}

}  // namespace whynan::cli
