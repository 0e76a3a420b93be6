#include "whynan/scan/scan.h"

#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <chrono>

#include "whynan/cli/commands.h"

namespace whynan::cli {
namespace {

struct ScanCommand {
  std::vector<std::string> paths;
  std::string as;
  OutputOptions output;
};

// One line of stderr, which is wiped in the end.
class ProgressBar {
 public:
  ProgressBar() = default;
  ~ProgressBar() {
    if (is_shown_) std::fprintf(stderr, "\r%*s\r", kLineWidth, "");
  }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void show(int64_t done_bytes, int64_t all_bytes) {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_) return;
    next_ = now + std::chrono::milliseconds(100);
    is_shown_ = true;
    const double share =
        static_cast<double>(done_bytes) / static_cast<double>(std::max<int64_t>(all_bytes, 1));
    const std::string bar(static_cast<size_t>(share * kBarWidth), '#');
    fmt::print(stderr, "\rscanning [{:<{}}] {:3.0f}% of {:.0f} MB", bar, kBarWidth, 100 * share,
               static_cast<double>(all_bytes) / 1e6);
  }

 private:
  static constexpr int kBarWidth = 30;
  static constexpr int kLineWidth = 64;

  std::chrono::steady_clock::time_point next_;
  bool is_shown_ = false;
};

Report scan_with_progress(const ScanCommand& command) {
  ProgressBar bar;
  ScanSettings settings{.as = dtype_named(command.as)};
  if (isatty(STDERR_FILENO) != 0) settings.progress = [&](int64_t done, int64_t all) { bar.show(done, all); };
  return scan_weights(std::vector<std::filesystem::path>(command.paths.begin(), command.paths.end()),
                      settings);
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
