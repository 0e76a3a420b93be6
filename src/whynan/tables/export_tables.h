#pragma once

#include <filesystem>
#include <functional>

#include "whynan/tables/column.h"

namespace whynan::tables {

// Appends rows to a Parquet file. It creates the file with the first batch, and closes it after the last.
using BatchWriter = std::function<void(const std::filesystem::path& file, const Column& rows, bool is_last)>;

// For the terminal.
struct ExportMessages {
  std::string summary;
  std::string warnings;  // a line for each thing that the tables lack
};

// Writes the tables of docs/parquet.md for the folders of one job, or for a tfdbg dump. Throws Error, or what
// `write` throws, and then leaves no file in `out`.
ExportMessages export_tables(const std::vector<std::filesystem::path>& paths,
                             const std::filesystem::path& out, const BatchWriter& write);

}  // namespace whynan::tables
