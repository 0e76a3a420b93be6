#pragma once

#include "whynan/record/repro/repro_case.h"

namespace whynan {

// Fills an empty folder with the case's tensors and repro.py, or a README.txt that says why there is no
// script. Throws WriteError.
void write_reproducer(const std::filesystem::path& folder, const ReproCase& repro_case, const Site& site,
                      const Stack& stack);

}  // namespace whynan
