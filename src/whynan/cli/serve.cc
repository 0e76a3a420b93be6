#include <CLI/CLI.hpp>

#include "whynan/cli/child.h"
#include "whynan/cli/commands.h"

namespace whynan::cli {
namespace {

struct ServeOptions {
  int port = 0;
  std::string out;
  std::string host = "127.0.0.1";
  uint64_t max_disk = uint64_t{10} << 30U;
  std::vector<std::string> watches;
  std::vector<std::string> breakpoints;
};

// gRPC's transport is Python's, so this process becomes the interpreter.
int serve(const ServeOptions& options) {
  std::vector<std::string> words = {options.out, options.host, std::to_string(options.port),
                                    std::to_string(options.max_disk)};
  for (const std::string& key : options.watches) words.push_back("watch " + key);
  for (const std::string& key : options.breakpoints) words.push_back("break " + key);
  become_python("whynan.tfdbg._console", std::move(words));
}

}  // namespace

Action add_serve(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& command =
      *app.add_subcommand("serve", "Watch runs that send their tensors to a grpc:// debug URL");
  command.add_option("--port", options->port, "Port to listen on; 0 picks a free one")
      ->required()
      ->check(CLI::Range(0, 65535).description(""))
      ->type_name("N");
  command.add_option("--out", options->out, "Folder for the dump")->required()->type_name("DIR");
  command
      .add_option("--host", options->host,
                  "Address to listen on (default: 127.0.0.1). Clients are not authenticated")
      ->type_name("HOST");
  command.add_option("--max-disk", options->max_disk, "Most to write, such as 500MB (default: 10GB)")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->type_name("SIZE");
  command.add_option("--watch", options->watches, "Enable these gated debug ops (READ_ONLY)")
      ->type_name("KEY");
  command.add_option("--break", options->breakpoints, "Make clients wait at these debug ops (READ_WRITE)")
      ->type_name("KEY");
  command.footer(
      "A KEY is node[:slot[:DebugOp]], and may hold wildcards. While it runs, the server reads these "
      "commands:\n"
      "  watch KEY, break KEY, disable KEY, continue [NUMBER], list, quit\n\n"
      "Example:\n  whynan serve --port 6064 --out dump --watch 'dense/*' --break loss");
  return [options] { return serve(*options); };
}

}  // namespace whynan::cli
