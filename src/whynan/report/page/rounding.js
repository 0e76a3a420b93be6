// Rounding error by module: as it was in the run, and as it would be in a narrower type.

const LEAST_DRAWN_ERROR = 1e-8;
const SPOILT_ERROR = 0.1;

const percent = (share) => (Number.isFinite(share) ? `${number(Number((100 * share).toPrecision(2)))}%` : "infinite");

// On a log scale, so that both float32's rounding and a spoilt value show.
function errorBar(error) {
  const filled = 1 - Math.log(Math.min(Math.max(error, LEAST_DRAWN_ERROR), 1)) / Math.log(LEAST_DRAWN_ERROR);
  const part = (style, share) => el(`i.${style}`, { style: `flex-grow: ${share}` });
  return el("span.pill", part(error > SPOILT_ERROR ? "nan" : "bars", filled), part("rest", 1 - filled));
}

function errorTable(modules, title, label) {
  const rows = modules.map((one) => ({ ...one, error: numeric(one.error), words: one.name.toLowerCase() }));
  const hasBackward = rows.some((row) => row.phase === "backward");
  const columns = [
    { title: "Name", key: (row) => row.name, cell: (row) => el("code.name", row.name) },
    { title: "Phase", key: (row) => (hasBackward ? row.phase : null) },
    numberColumn(title, (row) => row.error, percent),
    { title: "From 0.000001% to 100%", key: (row) => row.error, cell: (row) => errorBar(row.error) },
  ];
  const table = new Table(rows, columns, { label }).filter();
  return [el("div.controls", table.search), table.node, table.pager];
}

function roundingSection() {
  const modules = report.module_errors;
  if (modules.length === 0) return null;
  const note = `How far each output was from its value in a wider type, in the order in which they ran`;
  return section(
    "rounding",
    "Rounding error by module",
    note + firstOf(modules.length, report.totals.module_errors),
    ...errorTable(modules, "Error", "Search the errors by module"),
  );
}

function rankingSection() {
  const ranking = report.precision?.ranking;
  if (!ranking) return null;
  const kept = `, and ${percent(numeric(ranking.error_after))} with the first ${grouped(ranking.kept)} kept wide`;
  return section(
    "ranking",
    `Rounding error as ${report.precision.dtype}`,
    `The value at ${ranking.result} would be ${percent(numeric(ranking.error))} off${ranking.kept > 0 ? kept : ""}`,
    ...errorTable(ranking.modules, "Error if only it is narrow", "Search the ranking"),
  );
}
