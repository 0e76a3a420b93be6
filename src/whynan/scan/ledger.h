#pragma once

#include "whynan/analysis/tensor_table.h"
#include "whynan/scan/values.h"

// What scans and comparisons share in writing a Report.
namespace whynan::scan {

// Something wrong with one tensor.
struct Problem {
  Severity severity = Severity::kFault;
  std::string cause;
  std::string note;  // for its row
  std::string harm;
  std::string explanation;
  std::string fix;
  std::optional<Located> first;
  int64_t count = 0;
};

TensorRow row_for(const weights::StoredTensor& tensor);
Stack stack_for(const weights::StoredTensor& tensor);

// "w[2, 5]"
std::string element_name(const weights::StoredTensor& tensor, const Shape& index);
// "3 of 1,024"
std::string share_text(int64_t part, int64_t whole);

// What cannot be opened at all is among the errors too.
weights::Checkpoint open_or_note(const std::filesystem::path& path);

class Ledger {
 public:
  explicit Ledger(Subject subject) { report.subject = subject; }

  // The tensors at a path. Its errors and the files that are not read go into the report.
  std::vector<weights::StoredTensor> open(const std::filesystem::path& path);
  void add_unread(const weights::Checkpoint& checkpoint);
  void add_gap(const std::string& what, int64_t count, bool whole);
  void add_problem(const weights::StoredTensor& tensor, Problem problem, TensorRow& row);
  // Puts the problems first, and gives the verdict.
  Report close() &&;

  Report report;
  std::vector<TensorRow> rows;
};

}  // namespace whynan::scan
