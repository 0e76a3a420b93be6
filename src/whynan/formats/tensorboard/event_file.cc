#include "whynan/formats/tensorboard/event_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <utility>

#include "whynan/base/record_file.h"

namespace whynan::summary {

EventWriter::EventWriter(const std::filesystem::path& folder) {
  make_folders(folder);
  const double now = tf::seconds_since_1970();
  std::string first;
  append_frame(first, tf::encode(tf::Event{.wall_time = now, .file_version = "brain.Event:2"}));
  int number = 0;
  do {
    path_ = folder / fmt::format("events.out.tfevents.{}.{}.{}.{}", static_cast<int64_t>(now),
                                 tf::host_name(), getpid(), number++);
  } while (!write_new_file(path_, {first}, kOrdinaryFile));
}

void EventWriter::add(const tf::Event& event) {
  constexpr size_t kMaxBuffered = size_t{1} << 20U;
  append_frame(buffer_, tf::encode(event));
  if (buffer_.size() > kMaxBuffered) flush();
}

void EventWriter::flush() {
  if (!buffer_.empty()) append_or_throw(path_, {std::exchange(buffer_, {})});
}

std::optional<Damage> read_events(const std::filesystem::path& file, const EventHandler& handle) {
  RecordFile records(file);
  tf::Event event;
  std::vector<tf::SummaryValue> values;
  const auto decode = [&](std::string_view payload) {
    event = tf::decode_event(payload);
    values = tf::decode_summary(event.summary);
  };
  while (records.next(decode)) handle(event, values);
  return records.damage();
}

}  // namespace whynan::summary
