#pragma once

#include <memory>

#include "whynan/formats/tfdbg/v1_dump.h"

namespace whynan::tfdbg {

// Where a debug op sends its output.
class DebugSink {
 public:
  virtual ~DebugSink() = default;
  // Whether a gated op with this WatchKey::text() is enabled here.
  [[nodiscard]] virtual bool is_open(std::string_view watch_key) const = 0;
  virtual void publish(const WatchKey& key, const tf::Tensor& tensor, int64_t time) = 0;
};

// Throws std::invalid_argument unless `url` is file://FOLDER or grpc://HOST:PORT[/PATH]. Only the
// Python package brings a transport for the latter.
std::shared_ptr<DebugSink> sink_for(std::string_view url);

// Throws std::invalid_argument unless `url` is file://FOLDER.
std::filesystem::path folder_of(std::string_view url);

}  // namespace whynan::tfdbg
