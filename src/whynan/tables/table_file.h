#pragma once

#include "whynan/base/file.h"
#include "whynan/tables/export_tables.h"
#include "whynan/tables/rows.h"

namespace whynan::tables {

// The file of one table or partition, which is handed to the writer a batch at a time.
template <class Item>
class TableFile {
 public:
  TableFile(const std::filesystem::path& folder, const BatchWriter& write)
      : path_(folder / "data.parquet"), write_(write) {
    make_folders(folder);
  }

  void add(const Item& item) {
    if (rows_.length % kRowsBetweenChecks == 0 && rows_.bytes() >= kBatchBytes) {
      write_(path_, rows_, false);
      rows_.clear();
    }
    fill_row(Row(rows_), item);
  }

  // A file with no rows is written too, so that a query finds the table and its columns.
  void finish() { write_(path_, rows_, true); }

 private:
  // A batch becomes a row group. This bounds the memory, and keeps offsets far within their 32 bits.
  static constexpr size_t kBatchBytes = size_t{16} << 20U;
  static constexpr int64_t kRowsBetweenChecks = 64;

  std::filesystem::path path_;
  const BatchWriter& write_;
  Column rows_ = empty_column<Item>(fill_row);
};

}  // namespace whynan::tables
