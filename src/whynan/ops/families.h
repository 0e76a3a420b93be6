#pragma once

#include <array>
#include <vector>

#include "whynan/ops/op_rule.h"

namespace whynan::op_family {

using namespace op_flag;
using Rules = std::span<const OpRule>;

Rules arithmetic();
Rules decisions();
Rules layers();
Rules linear_algebra();
Rules movement();
Rules reductions();
Rules special();

inline std::array<Rules, 7> all() {
  return {arithmetic(), decisions(), layers(), linear_algebra(), movement(), reductions(), special()};
}

std::vector<std::string_view> split_names(std::string_view names);

inline constexpr std::string_view kGuardTheInput =
    "make the input safe before the op, as in f(where(ok, x, 1)); masking its result does not protect the "
    "gradient";

// Where the slope is infinite, the op's own result was too, and so something has left that result out.
inline constexpr Explanation kSlopeAtPole = {"where-gradient-trap",
                                             "{operand} is 0{share}; the result of {op} is left out there, "
                                             "but its slope is infinite, and 0 × inf is NaN",
                                             kGuardTheInput};

inline constexpr Explanation kSlopeOfNorm = {
    "norm-gradient-at-zero",
    "the input is 0, or so tiny that its square underflows{share}, and there {op} has no derivative",
    "add a small number under the root, or move the input off 0"};

}  // namespace whynan::op_family
