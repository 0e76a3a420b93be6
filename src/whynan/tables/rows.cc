#include "whynan/tables/rows.h"

#include <cmath>

namespace whynan::tables {
namespace {

// These stand in for what a record lacks; all that they hold is written as null.
const Event kNoEvent;
const Output kNoOutput;
const Frame kNoFrame;

void fill_value_id(Row row, const ValueId& value) {
  row.add("storage", value.storage);
  row.add("version", value.version);
}

void add_frame(Row& row, const Frame& frame) {
  row.add("file", frame.file);
  row.add("line", frame.line, frame.line > 0);
  row.add("function", frame.function);
  row.add("source", frame.source);
}

void fill_frame(Row row, const Frame& frame) {
  add_frame(row, frame);
  row.add("library", frame.library);
}

void add_place(Row& row, const Stack& stack) {
  const Frame* own = stack.user_frame();
  row.add("name", stack.name);
  add_frame(row, own != nullptr ? *own : kNoFrame);
  row.add_list("stack", stack.frames, fill_frame);
}

void add_dtype(Row& row, DType dtype) {
  row.add("dtype", info(dtype).kind != DTypeKind::kUnknown ? info(dtype).name : std::string_view());
}

void add_health(Row& row, const Output& output) {
  const Health& health = output.health;
  const bool has_flags = health.knows(Health::kFlags);
  const bool has_counts = health.knows(Health::kNonFiniteCounts);
  const bool has_signs = health.knows(Health::kSignCounts);
  // With no finite value the range is empty and the moments are NaN, which would spoil an aggregate.
  const bool has_range = health.knows(Health::kRange) && health.min <= health.max;
  const bool has_moments = health.knows(Health::kMoments) && !std::isnan(health.mean);
  row.add("count", health.count, health.knows(Health::kCount));
  row.add("non_finite", output.flagged || health.has_non_finite(), output.flagged || has_flags);
  row.add("has_nan", health.has_nan, has_flags);
  row.add("has_neg_inf", health.has_neg_inf, has_flags);
  row.add("has_pos_inf", health.has_pos_inf, has_flags);
  row.add("largest", health.largest, health.knows(Health::kLargest));
  row.add("nan", health.nan, has_counts);
  row.add("neg_inf", health.neg_inf, has_counts);
  row.add("pos_inf", health.pos_inf, has_counts);
  row.add("negative", health.negative, has_signs);
  row.add("zero", health.zero, has_signs);
  row.add("positive", health.positive, has_signs);
  row.add("subnormal", health.subnormal, health.knows(Health::kSubnormal));
  row.add("min", health.min, has_range);
  row.add("max", health.max, has_range);
  row.add("mean", health.mean, has_moments);
  const double variance = health.variance();
  row.add("variance", variance, has_moments && !std::isnan(variance));
}

void add_birth(Row& row, const Birth& birth) {
  const bool is_located = birth.detail == BirthDetail::kElement;
  row.add("kind", name_of(birth.kind));
  row.add("value", birth.value, birth.detail != BirthDetail::kFlag);
  add_dtype(row, birth.dtype);
  row.add_list("shape", is_located ? &birth.shape : nullptr);
  row.add_list("index", is_located ? &birth.index : nullptr);
}

}  // namespace

void fill_row(Row row, const EventRow& item) {
  const Event& event = item.event != nullptr ? *item.event : kNoEvent;
  const bool has_output = item.output < event.outputs.size();
  const Output& output = has_output ? event.outputs[item.output] : kNoOutput;
  row.add("process", item.process);
  row.add("sequence", event.sequence);
  row.add("step", event.step);
  row.add("site", event.site);
  row.add_list("inputs", event.inputs, fill_value_id);
  row.add("output", item.output, has_output);
  row.add("storage", output.value.storage, has_output);
  row.add("version", output.value.version, has_output);
  add_dtype(row, output.dtype);
  row.add_list("shape", output.shape ? &*output.shape : nullptr);
  add_health(row, output);
  row.add("hash", output.hash);
}

void fill_row(Row row, const SiteRow& item) {
  row.add("process", item.process);
  row.add("site", item.id);
  row.add("op", item.site.op);
  row.add("inner_op", item.site.inner_op);
  row.add("phase", item.site.id != 0 ? name_of(item.site.phase) : std::string_view());
  add_place(row, item.stack);
}

void fill_row(Row row, const FindingRow& item) {
  const Finding& finding = item.finding;
  const std::optional<Spread>& spread = finding.spread;
  row.add("finding", item.position);
  row.add("severity", name_of(finding.severity));
  row.add("cause", finding.cause);
  row.add("step", finding.step);
  row.add("op", finding.op);
  row.add("phase", name_of(finding.phase));
  add_place(row, finding.stack);
  row.add("harm", finding.harm);
  row.add("explanation", finding.explanation);
  row.add("fix", finding.fix);
  row.add("inferred", finding.inferred);
  add_birth(row, finding.birth);
  row.add_list("ranks", &finding.ranks);
  row.add("spread_by", spread ? spread->collective.text : std::string_view());
  row.add_list("spread_to", spread ? &spread->ranks : nullptr);
  row.add("error_before", finding.error ? finding.error->before : 0, finding.error.has_value());
  row.add("error_after", finding.error ? finding.error->after : 0, finding.error.has_value());
}

void fill_row(Row row, const ProcessRow& item) {
  row.add("rank", item.process.rank);
  row.add("process", item.key);
  row.add("pid", item.process.pid, item.process.pid != 0);
  row.add("forked", item.process.forked);
  row.add("job_size", item.process.ranks, item.process.ranks != 0);
  row.add("ops", item.progress.ops);
  row.add("events", item.events);
  row.add("finished", item.progress.finished);
  row.add("shadowed_ops", item.progress.shadowed_ops);
}

void fill_row(Row row, const ModuleErrorRow& item) {
  row.add("position", item.position);
  row.add("module", item.module.name);
  row.add("phase", name_of(item.module.phase));
  row.add("error", item.module.error);
}

void fill_row(Row row, const Gap& item) {
  row.add("what", item.what);
  row.add("count", item.count);
  row.add("whole", item.whole);
}

}  // namespace whynan::tables
