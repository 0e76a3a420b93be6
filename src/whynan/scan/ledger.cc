#include "whynan/scan/ledger.h"

#include <algorithm>
#include <cstring>

#include "whynan/base/error.h"
#include "whynan/blame/phrases.h"

namespace whynan::scan {
namespace {

template <class Item>
void put_worst_first(std::vector<Item>& items) {
  const auto is_worse = [](const Item& a, const Item& b) { return a.severity > b.severity; };
  if (!std::is_sorted(items.begin(), items.end(), is_worse))
    std::stable_sort(items.begin(), items.end(), is_worse);
}

// The order of a safetensors file is its writer's whim; other formats keep that of the model.
void sort_safetensors_keys(std::vector<TensorRow>& rows) {
  for (auto first = rows.begin(); first != rows.end();) {
    const auto end =
        std::find_if(first, rows.end(), [&](const TensorRow& row) { return row.file != first->file; });
    if (first->file.ends_with(".safetensors")) {
      std::sort(first, end, [](const TensorRow& a, const TensorRow& b) {
        return strverscmp(a.name.c_str(), b.name.c_str()) < 0;
      });
    }
    first = end;
  }
}

}  // namespace

TensorRow row_for(const weights::StoredTensor& tensor) {
  return {.file = tensor.file.string(), .name = tensor.key, .type = tensor.type, .shape = tensor.shape};
}

Stack stack_for(const weights::StoredTensor& tensor) {
  return {.frames = {{.file = tensor.file.string()}}, .name = tensor.key, .role = Role::kLoading};
}

std::string element_name(const weights::StoredTensor& tensor, const Shape& index) {
  return tensor.key + subscript(index);
}

std::string share_text(int64_t part, int64_t whole) { return grouped(part) + " of " + grouped(whole); }

weights::Checkpoint open_or_note(const std::filesystem::path& path) try {
  return weights::open(path);
} catch (const Error& error) {
  return {.errors = {error.what()}};
}

std::vector<weights::StoredTensor> Ledger::open(const std::filesystem::path& path) {
  weights::Checkpoint checkpoint = open_or_note(path);
  add_unread(checkpoint);
  return std::move(checkpoint.tensors);
}

void Ledger::add_unread(const weights::Checkpoint& checkpoint) {
  report.errors.insert(report.errors.end(), checkpoint.errors.begin(), checkpoint.errors.end());
  for (const std::string& skipped : checkpoint.skipped) add_gap(skipped, 1, false);
}

void Ledger::add_gap(const std::string& what, int64_t count, bool whole) {
  if (count > 0) report.unwatched.push_back({what, count, whole});
}

void Ledger::add_problem(const weights::StoredTensor& tensor, Problem problem, TensorRow& row) {
  row.severity = std::max(row.severity, problem.severity);
  row.note += (row.note.empty() ? "" : "; ") + problem.note;
  Birth birth{.kind = BirthKind::kExternal,
              .dtype = tensor.dtype,
              .shape = tensor.shape,
              .count = problem.count,
              .detail = problem.first ? BirthDetail::kElement : BirthDetail::kFlag};
  if (problem.first) {
    birth.value = problem.first->value;
    birth.index = problem.first->index;
  }
  report.findings.push_back({.severity = problem.severity,
                             .cause = std::move(problem.cause),
                             .op = "load",
                             .phase = Phase::kInput,
                             .stack = stack_for(tensor),
                             .harm = std::move(problem.harm),
                             .explanation = std::move(problem.explanation),
                             .fix = std::move(problem.fix),
                             .birth = std::move(birth)});
}

Report Ledger::close() && {
  put_worst_first(report.findings);
  sort_safetensors_keys(rows);
  put_worst_first(rows);
  const Severity worst = report.findings.empty() ? Severity::kNone : report.findings[0].severity;
  const bool is_incomplete =
      rows.empty() || !report.errors.empty() ||
      std::any_of(report.unwatched.begin(), report.unwatched.end(), [](const Gap& gap) { return gap.whole; });
  report.verdict = worst == Severity::kFault     ? Verdict::kFault
                   : is_incomplete               ? Verdict::kUnchecked
                   : worst == Severity::kWarning ? Verdict::kWarning
                                                 : Verdict::kHealthy;
  report.tensors = std::make_shared<TensorTable>(TensorTable{std::move(rows)});
  return std::move(report);
}

}  // namespace whynan::scan
