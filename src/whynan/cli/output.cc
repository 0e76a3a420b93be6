#include "whynan/cli/output.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>

#include "whynan/base/error.h"
#include "whynan/base/escape_controls.h"
#include "whynan/report/json.h"
#include "whynan/report/terminal.h"

namespace whynan::cli {
namespace {

bool is_stderr(std::FILE* stream) {
  struct stat ours {};
  struct stat errors {};
  return fstat(fileno(stream), &ours) == 0 && fstat(fileno(stderr), &errors) == 0 &&
         ours.st_dev == errors.st_dev && ours.st_ino == errors.st_ino;
}

OutputFile json_file(const std::string& path, const std::vector<std::string>& inputs,
                     bool makes_folders) try {
  return {path,
          {.kind = "a JSON report of whynan's",
           .is_of_kind =
               [](const std::filesystem::path& file) { return is_json_report(MappedFile(file).bytes()); },
           .inputs = {inputs.begin(), inputs.end()},
           .makes_folders = makes_folders}};
} catch (const Error& error) {
  throw Error(fmt::format("{}; --json takes the file to write the report to, as in --json report.json",
                          error.what()));
}

}  // namespace

void add_json_option(CLI::App& command, OutputOptions& options) {
  // Checked while parsing too: if it was taken for a switch, other complaints would only mislead.
  const auto take = [&options](const std::string& path) {
    if (!path.empty()) json_file(path, {}, options.makes_folders);
    options.json = path;
  };
  command.add_option_function<std::string>("--json", take, "Also write the report to this file, as JSON")
      ->type_name("FILE");
}

void add_output_options(CLI::App& command, OutputOptions& options) {
  add_json_option(command, options);
  command.add_flag("--show-ignored", options.show_ignored, "List the non-finite values that did no harm");
}

CLI::Option* add_narrower_type(CLI::App& command, std::string& type, const std::string& help) {
  return command.add_option("--as", type, help)
      ->type_name("TYPE")
      ->check(CLI::IsMember({"float16", "bfloat16", "float8_e4m3fn"}));
}

Delivery::Delivery(const OutputOptions& options, const std::vector<std::string>& inputs)
    : show_ignored_(options.show_ignored) {
  if (!options.json.empty()) json_ = json_file(options.json, inputs, options.makes_folders);
}

int Delivery::deliver(const Report& report, std::FILE* stream) const {
  const std::string text = to_terminal(report, {wants_colour(fileno(stream)), show_ignored_});
  bool delivered =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  // A report that goes to a file or a pipe must not take the errors out of sight.
  if (!is_stderr(stream)) {
    for (const std::string& error : report.errors) fmt::print(stderr, "whynan: {}\n", escape_controls(error));
  }
  try {
    if (json_) json_->write(to_json(report));
  } catch (const Error& error) {
    fmt::print(stderr, "whynan: {}\n", escape_controls(error.what()));
    delivered = false;
  }
  if (!report.errors.empty()) return kUsageStatus;
  if (report.verdict == Verdict::kFault) return 1;
  return report.verdict == Verdict::kUnchecked || !delivered ? kUsageStatus : 0;
}

}  // namespace whynan::cli
