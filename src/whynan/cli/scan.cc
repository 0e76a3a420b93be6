#include <CLI/CLI.hpp>

#include "whynan/cli/commands.h"
#include "whynan/cli/progress_bar.h"
#include "whynan/post_mortem/post_mortem.h"

namespace whynan::cli {
namespace {

struct ScanCommand {
  std::vector<std::string> paths;
  std::string as;
  OutputOptions output;
};

Report scan_with_progress(const ScanCommand& command) {
  ProgressBar bar;
  return scan_in_order(std::vector<std::filesystem::path>(command.paths.begin(), command.paths.end()),
                       {.as = dtype_named(command.as), .progress = bar.handler()});
}

}  // namespace

Action add_scan(CLI::App& app) {
  auto options = std::make_shared<ScanCommand>();
  CLI::App& command = *app.add_subcommand("scan", "Check the health of every tensor in weight files");
  command
      .add_option("PATH", options->paths,
                  "safetensors, .npy, .npz, PyTorch, GGUF or ONNX files, TensorFlow checkpoints, or folders")
      ->required();
  add_narrower_type(command, options->as, "Say which tensors would overflow or flush to zero in this type");
  add_json_option(command, options->output);
  command.footer("Examples:\n  whynan scan checkpoint-500/\n  whynan scan model.safetensors --as float16");
  return [options] {
    const Delivery delivery(options->output, options->paths);
    return delivery.deliver(scan_with_progress(*options), stdout);
  };
}

}  // namespace whynan::cli
