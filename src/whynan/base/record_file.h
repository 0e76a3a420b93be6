#pragma once

#include <memory>

#include "whynan/base/error.h"
#include "whynan/base/file.h"
#include "whynan/base/framing.h"

namespace whynan {

// Streams the records of a TFRecord file of any size in little memory. Trouble ends the stream, and is kept.
class RecordFile {
 public:
  explicit RecordFile(std::filesystem::path path);

  // Calls decode(payload) on the next record, and returns whether there was one. The payload lives as long as
  // this object. An Error from `decode` is damage at that record.
  template <class Decode>
  bool next(Decode&& decode) {
    const std::optional<std::string_view> payload = next_payload();
    try {
      if (payload) decode(*payload);
    } catch (const Error& error) {
      stop(error.what());
      return false;
    }
    return payload.has_value();
  }

  // Marks the record last returned as damaged.
  void stop(std::string_view reason, bool torn = false);
  [[nodiscard]] const std::optional<Damage>& damage() const { return damage_; }

 private:
  std::optional<std::string_view> next_payload();

  std::filesystem::path path_;
  std::unique_ptr<MappedFile> file_;
  FrameReader frames_{{}};
  size_t released_ = 0;
  std::optional<Damage> damage_;
};

}  // namespace whynan
