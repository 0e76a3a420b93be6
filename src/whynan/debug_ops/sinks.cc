#include "whynan/debug_ops/sinks.h"

#include <fmt/core.h>

#include <atomic>
#include <cstdlib>

#include "whynan/debug_ops/grpc_sink.h"

namespace whynan::tfdbg {
namespace {

constexpr std::string_view kFileScheme = "file://";

// As in TensorFlow, so that a forgotten watch does not fill the disk.
void count_against_limit(const tf::Tensor& tensor, const std::filesystem::path& root) {
  static std::atomic<uint64_t> used = 0;
  const char* setting = std::getenv("TFDBG_DISK_BYTES_LIMIT");
  const uint64_t limit =
      setting != nullptr && *setting != '\0' ? std::strtoull(setting, nullptr, 10) : uint64_t{100} << 30U;
  uint64_t size =
      tensor.has_numbers() ? element_count(tensor.shape) * info(tf::dtype_of(tensor.type)).size : 0;
  for (const std::string& text : tensor.strings) size += text.size();
  if (used.fetch_add(size) + size <= limit) return;
  used -= size;
  throw WriteError(
      fmt::format("{}: this process has dumped its limit of {} bytes; TFDBG_DISK_BYTES_LIMIT raises it",
                  root.string(), limit));
}

class FileSink final : public DebugSink {
 public:
  explicit FileSink(std::filesystem::path root) : root_(std::move(root)) {}

  [[nodiscard]] bool is_open(std::string_view) const override { return true; }
  void publish(const WatchKey& key, const tf::Tensor& tensor, int64_t time) override {
    count_against_limit(tensor, root_);
    dump_tensor(root_, key, tensor, time);
  }

 private:
  std::filesystem::path root_;
};

}  // namespace

std::filesystem::path folder_of(std::string_view url) {
  if (!url.starts_with(kFileScheme) || url.size() == kFileScheme.size() ||
      url.find('\0') != std::string_view::npos) {
    throw std::invalid_argument(fmt::format("the debug URL \"{}\" is not of the form file://FOLDER", url));
  }
  return url.substr(kFileScheme.size());
}

std::shared_ptr<DebugSink> sink_for(std::string_view url) {
  if (url.starts_with(kGrpcScheme)) return GrpcSink::shared(url);
  return std::make_shared<FileSink>(folder_of(url));
}

}  // namespace whynan::tfdbg
