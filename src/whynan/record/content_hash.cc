#include "whynan/record/content_hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>
#include <cstring>

#include "whynan/tensor/walk.h"

namespace whynan {

uint64_t content_hash(const TensorView& tensor) {
  const auto size = static_cast<size_t>(info(tensor.dtype).size);
  if (tensor.strides.empty())
    return XXH3_64bits(tensor.data, static_cast<size_t>(element_count(tensor.shape)) * size);
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  std::array<char, 4096> gathered{};
  size_t used = 0;
  walk(tensor, tensor.shape, [&](size_t, int64_t offset) {
    if (used == gathered.size()) {
      XXH3_64bits_update(&state, gathered.data(), used);
      used = 0;
    }
    std::memcpy(gathered.data() + used, static_cast<const char*>(tensor.data) + offset, size);
    used += size;
    return true;
  });
  XXH3_64bits_update(&state, gathered.data(), used);
  return XXH3_64bits_digest(&state);
}

}  // namespace whynan
