#pragma once

#include <string_view>

namespace whynan {

// The op of one call of a compiled region. A birth there is one that no replay could look for.
inline constexpr std::string_view kCompiledCallOp = "compiled_call";

}  // namespace whynan
