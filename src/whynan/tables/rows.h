#pragma once

#include "whynan/blame/report.h"
#include "whynan/tables/column.h"

// The columns of each table. docs/parquet.md lists them: add new ones, and never change the old.
namespace whynan::tables {

struct EventRow {
  std::string_view process;
  const Event* event = nullptr;
  size_t output = 0;
};

struct SiteRow {
  std::string_view process;
  uint32_t id = 0;  // as the events name it, even if the trace does not define it
  Site site;
  Stack stack;
};

struct FindingRow {
  int64_t position = 0;
  Finding finding;
};

struct ProcessRow {
  std::string_view key;
  Process process;
  Progress progress;
  int64_t events = 0;  // that were exported
};

struct ModuleErrorRow {
  int64_t position = 0;
  ModuleError module;
};

void fill_row(Row row, const ModuleErrorRow& item);
void fill_row(Row row, const EventRow& item);
void fill_row(Row row, const SiteRow& item);
void fill_row(Row row, const FindingRow& item);
void fill_row(Row row, const ProcessRow& item);
void fill_row(Row row, const Gap& item);

}  // namespace whynan::tables
