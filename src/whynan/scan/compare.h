#pragma once

#include <filesystem>

#include "whynan/blame/report.h"

namespace whynan {

// Compares the tensors of two weight files or folders, key by key. Two values agree when they are within
// atol + rtol * (the larger magnitude). A tolerance that is not given suits the coarser of the two types. A
// row has the health of `b`'s tensor. What cannot be read goes to Report::errors.
Report compare_weights(const std::filesystem::path& a, const std::filesystem::path& b,
                       std::optional<double> rtol = {}, std::optional<double> atol = {});

}  // namespace whynan
