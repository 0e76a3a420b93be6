#pragma once

#include "whynan/capture/exhibit.h"

namespace whynan {

// Fills an empty folder with the exhibit's tensors and repro.py, or a README.txt that says why there is no
// script. Throws WriteError.
void write_reproducer(const std::filesystem::path& folder, const Exhibit& exhibit, const Site& site,
                      const Stack& stack);

}  // namespace whynan
