#pragma once

#include <cstdint>
#include <string_view>

namespace whynan {

// Bytes, from such as "500MB", "1.5G" or "0". The units are powers of 1024. Throws Error.
int64_t parse_size(std::string_view text);

}  // namespace whynan
