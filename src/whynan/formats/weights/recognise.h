#pragma once

#include "whynan/formats/weights/listing.h"

// Which format a file has, by its name and by its content.
namespace whynan::weights {

enum class Promise : uint8_t {  // what a file's name says
  kNothing,
  kWeights,
  kMaybeWeights,  // many kinds of file end in .bin, .pkl or .tar
  kShardIndex,
  kTfData,  // a TensorFlow checkpoint's data shard
  kOtherFormat,
};
Promise promise_of(const std::filesystem::path& path);

// Whether the content alone shows it to be a weight file, sound or not. Throws Error if it cannot be read.
bool looks_like_weights(const std::filesystem::path& path);
// Why a file cannot be what any name promises: it is empty, an error page, a pointer, or too old.
std::optional<std::string> why_unusable(std::string_view bytes);

// Runs the parser that the content calls for, or else the name. Throws Error if there is none.
void list_file(Listing& out);

}  // namespace whynan::weights
