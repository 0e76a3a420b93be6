#pragma once

#include <isa-l/crc.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

namespace whynan {

// The CRC-32C of what gave `crc`, followed by `bytes`. That of nothing is 0.
inline uint32_t extend_crc32c(uint32_t crc, std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t part = std::min<size_t>(bytes.size(), 1U << 30U);  // ISA-L takes an int
    crc = ~crc32_iscsi(reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data())),
                       static_cast<int>(part), ~crc);
    bytes.remove_prefix(part);
  }
  return crc;
}

// As TensorFlow's files store it.
inline uint32_t mask_crc32c(uint32_t crc) { return std::rotr(crc, 15) + 0xa282ead8U; }

}  // namespace whynan
