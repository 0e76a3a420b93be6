#include "whynan/report/json.h"

#include "whynan/report/json_values.h"

namespace whynan::json {
namespace {

Json of_frame(const Frame& frame) {
  return {{"file", frame.file}, {"line", frame.line}, {"function", frame.function}, {"source", frame.source}};
}

Json of_stop(const Stop& stop) { return {{"text", stop.text}, {"file", stop.file}, {"line", stop.line}}; }

Json of_birth(const Birth& birth) {
  const bool is_located = birth.detail == BirthDetail::kElement;
  return {{"kind", name_of(birth.kind)},
          {"value", birth.detail != BirthDetail::kFlag ? strict(birth.value) : Json()},
          {"dtype", info(birth.dtype).name},
          {"shape", is_located ? Json(birth.shape) : Json()},
          {"index", is_located ? Json(birth.index) : Json()},
          {"count", birth.count},
          {"operands",
           list(birth.operands, [](const Evidence& operand) { return or_null(operand.value, strict); })},
          {"true_value", or_null(birth.true_value, strict)},
          {"file", birth.file.empty() ? Json() : Json(birth.file)},
          {"key", birth.key.empty() ? Json() : Json(birth.key)}};
}

Json of_growth(const Growth& growth) {
  return {{"first_step", growth.first_step},
          {"last_step", growth.last_step},
          {"from", strict(growth.from)},
          {"to", strict(growth.to)}};
}

Json of_error(const RoundingError& error) {
  return {{"before", strict(error.before)}, {"after", strict(error.after)}, {"experiment", error.experiment}};
}

Json of_spread(const Spread& spread) {
  const Stop& stop = spread.collective;
  return {{"op", stop.text}, {"file", stop.file}, {"line", stop.line}, {"ranks", spread.ranks}};
}

Json of_roll(const Roll& roll) {
  if (roll.count == 0) return {};
  return {{"count", roll.count},
          {"missing", roll.missing},
          {"killed", roll.killed},
          {"terminated", roll.terminated}};
}

Json of_finding(const Finding& finding) {
  return {{"severity", name_of(finding.severity)},
          {"cause", finding.cause},
          {"op", finding.op},
          {"phase", name_of(finding.phase)},
          {"step", or_null(finding.step)},
          {"chart_step", or_null(finding.chart_step)},
          {"iteration", finding.birth.iteration},
          {"rank", finding.rank},
          {"ranks", finding.ranks},
          {"spread", or_null(finding.spread, of_spread)},
          {"name", finding.stack.name},
          {"stack", list(finding.stack.frames, of_frame)},
          {"harm", finding.harm},
          {"explanation", finding.explanation},
          {"fix", finding.fix},
          {"evidence", finding.inferred ? "inferred" : "observed"},
          {"birth", of_birth(finding.birth)},
          {"path", list(finding.path, of_stop)},
          {"error", or_null(finding.error, of_error)},
          {"experiment", finding.experiment.empty() ? Json() : Json(finding.experiment)},
          {"rows", finding.rows},
          {"dataset_indices", finding.dataset_indices},
          {"last_good", finding.last_good.empty() ? Json() : Json(finding.last_good)},
          {"first_bad", finding.first_bad.empty() ? Json() : Json(finding.first_bad)},
          {"growth", or_null(finding.growth, of_growth)},
          {"reproducer", finding.reproducer.empty() ? Json() : Json(finding.reproducer)}};
}

Json of_ignored(const Ignored& source) {
  return {{"op", source.op},
          {"phase", name_of(source.phase)},
          {"name", source.stack.name},
          {"stack", list(source.stack.frames, of_frame)},
          {"value", strict(source.value)},
          {"count", source.count},
          {"reason", source.reason},
          {"rule", source.rule}};
}

Json of_gap(const Gap& gap) { return {{"what", gap.what}, {"count", gap.count}}; }

}  // namespace

Json of_module_error(const ModuleError& module) {
  return {{"name", module.name}, {"phase", name_of(module.phase)}, {"error", strict(module.error)}};
}

Json of_report(const Report& report) {
  Json json = {{"verdict", name_of(report.verdict)},
               {"subject", name_of(report.subject)},
               {"findings", list(report.findings, of_finding)},
               {"ignored", list(report.ignored, of_ignored)},
               {"unwatched", list(report.unwatched, of_gap)},
               {"errors", report.errors},
               {"cut_short", report.cut_short.empty() ? Json() : Json(report.cut_short)},
               {"running", report.is_running},
               {"thinned_events", report.thinned_events},
               {"program_status", or_null(report.program_status)},
               {"ranks", of_roll(report.ranks)},
               {"ops", report.ops},
               {"steps", report.steps},
               {"shadowed_ops", or_null(report.shadowed_ops)},
               {"module_errors", list(report.module_errors, of_module_error)},
               {"trace", report.trace}};
  if (!report.summary.empty()) json["summary"] = report.summary;
  if (report.tensors) json["tensors"] = of_tensors(*report.tensors);
  if (report.post_mortem) json["post_mortem"] = of_post_mortem(*report.post_mortem);
  if (report.precision) json["precision"] = of_precision(*report.precision);
  return json;
}

}  // namespace whynan::json

std::string whynan::to_json(const Report& report) {
  return json::of_report(report).dump(2, ' ', false, json::Json::error_handler_t::replace) + "\n";
}

bool whynan::is_json_report(std::string_view text) {
  // The first key spares us parsing a large file of the user's.
  constexpr size_t kStartBytes = 32;
  if (text.substr(0, kStartBytes).find(R"("verdict")") == std::string_view::npos) return false;
  const json::Json report = json::Json::parse(text, nullptr, false);
  return report.contains("findings") && report.contains("ignored") && report.contains("unwatched");
}
