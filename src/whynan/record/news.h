#pragma once

#include <atomic>
#include <cstdint>

namespace whynan {

// Counts this process's records that can make a finding with no sink: alerts, symptoms and rounding errors.
// Reading the journal is slow, so whoever tells of them does it only once this has changed.
inline std::atomic<int64_t> news_count = 0;

}  // namespace whynan
