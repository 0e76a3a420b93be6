#pragma once

#include <filesystem>
#include <functional>

#include "whynan/base/error.h"
#include "whynan/formats/tensorflow/event.h"

namespace whynan::summary {

// Writes a new event file in `folder`, for TensorBoard. Every failed write throws WriteError. Not
// thread-safe.
class EventWriter {
 public:
  explicit EventWriter(const std::filesystem::path& folder);

  // Events are buffered: call `flush` after the last.
  void add(const tf::Event& event);
  void flush();
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  std::string buffer_;
};

// Hands over each event, with the values of its summary, up to the first damage.
using EventHandler = std::function<void(const tf::Event&, const std::vector<tf::SummaryValue>&)>;
std::optional<Damage> read_events(const std::filesystem::path& file, const EventHandler& handle);

}  // namespace whynan::summary
