#pragma once

#include "whynan/analysis/precision/precision.h"
#include "whynan/analysis/tensor_table.h"

namespace whynan::terminal {

inline constexpr std::string_view kRed = "1;31";
inline constexpr std::string_view kYellow = "1;33";
inline constexpr std::string_view kGreen = "32";
inline constexpr std::string_view kBold = "1";
inline constexpr std::string_view kDim = "2";

// Text with its control characters escaped, in one of those styles if there is colour.
std::string styled(std::string_view style, std::string_view text, bool colour);

// Each ends with an empty line, unless it is empty.
std::string tensor_lines(const TensorTable& table, Subject subject, bool colour);
std::string precision_lines(const PrecisionAdvice& advice, bool colour);

}  // namespace whynan::terminal
