// The smaller sections, and the page as a whole.

const firstOf = (shown, total) =>
  total > shown ? `; these are the first ${grouped(shown)} of ${grouped(total)}` : "";

function precisionSection() {
  const { precision, totals } = report;
  if (!precision) return null;
  const fits = precision.fits.map((fit) => ({ ...fit, words: fit.name.toLowerCase() }));
  const headroom = (fit) => {
    const room = numeric(fit.headroom);
    return el(
      `span.tag.${room < 1 ? "fault" : room < 2 ? "warning" : "none"}`,
      room === Infinity ? "any" : `${number(room)}×`,
    );
  };
  const columns = [
    {
      title: "Name",
      key: (fit) => fit.name,
      cell: (fit) => [el("code.name", fit.name), fit.inherited && el("span.tag", "made elsewhere")],
    },
    { title: "Phase", key: (fit) => report.history && fit.phase },
    numberColumn("Largest", (fit) => numeric(fit.largest)),
    { title: "Headroom", key: (fit) => numeric(fit.headroom), cell: headroom, isNumber: true },
    numberColumn("Would overflow", (fit) => fit.overflowing, grouped),
    numberColumn("Would flush to zero", (fit) => fit.flushed, grouped),
  ];
  const table = new Table(fits, columns, { label: "Search the headroom table" }).filter();
  const keep = (what, names) =>
    names?.length > 0 &&
    el(
      "p.keep",
      el("b", `Keep ${what}in float32: `),
      names.map((name) => [el("code.tag", name), " "]),
    );
  const advice = [keep("", precision.keep), keep("the gradients ", precision.keep_backward)].filter(Boolean);
  if (totals.keep > precision.keep.length)
    advice.push(el("p.note", `and ${grouped(totals.keep - precision.keep.length)} more`));
  const note = `Headroom is the type's largest value over the largest seen${firstOf(fits.length, totals.fits)}`;
  if (fits.length === 0)
    return section(
      "precision",
      `As ${precision.dtype}`,
      "No magnitudes were recorded, so nothing can be said",
    );
  return section(
    "precision",
    `As ${precision.dtype}`,
    note,
    advice.length > 0 ? advice : el("p.keep", "Nothing needs to stay in float32."),
    el("div.controls", table.search),
    table.node,
    table.pager,
  );
}

function ignoredSection() {
  if (report.ignored.length === 0) return null;
  const table = new Table(report.ignored, [
    {
      title: report.subject === "scan" ? "File" : "Line",
      key: ({ stack: [frame] }) => frame && place(frame),
      cell: ({ stack: [frame] }) => frame && [place(frame), " ", el("code.name", frame.source)],
    },
    { title: "Name", key: (source) => source.name, cell: (source) => el("code.name", source.name) },
    { title: "Op", key: whatRan },
    numberColumn("Value", (source) => numeric(source.value)),
    numberColumn("Count", (source) => source.count, grouped),
    { title: "Why it is ignored", key: (source) => source.reason },
  ]).filter();
  const note = `Non-finite values that did no harm${firstOf(report.ignored.length, report.totals.ignored)}`;
  return section(
    "ignored",
    "Ignored sources",
    note,
    table.node,
    report.ignored.length > table.pageRows && table.pager,
  );
}

function themeButton() {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const button = el("button.theme", { click: () => use(root.dataset.theme !== "dark") });
  function use(isDark) {
    root.dataset.theme = isDark ? "dark" : "light";
    fill(button, isDark ? "Light theme" : "Dark theme");
    document.dispatchEvent(new Event("theme"));
  }
  system.addEventListener("change", () => use(system.matches));
  use(system.matches);
  return button;
}

function main() {
  const table = tensorTable();
  const findInTable = (words) => {
    table.search.value = words;
    table.filter().search.focus();
  };
  document.title = escapeControls(`${headline()} · whynan`);
  document.body.append(
    el(
      "header.top",
      el("b", "whynan"),
      el("span.tag", report.subject),
      el("code", report.trace),
      themeButton(),
    ),
    el(
      "main",
      verdictSection(),
      trainingSection(),
      parameterSection(),
      heatSection(findInTable),
      roundingSection(),
      precisionSection(),
      rankingSection(),
      tensorSection(table),
      lossScaleSection(),
      ignoredSection(),
    ),
  );
}

main();
