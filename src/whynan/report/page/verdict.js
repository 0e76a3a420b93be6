// The verdict: what happened, the line, why, the fix, and the path from birth to sink.

const TOKENS =
  /(#.*)|("[^"]*"|'[^']*')|\b(\d[\d_.]*(?:e[-+]?\d+)?)\b|\b(def|class|return|for|in|if|elif|else|while|with|as|import|from|lambda|not|and|or|is|None|True|False)\b/g;

function highlighted(line) {
  const parts = [];
  let done = 0;
  for (const match of line.matchAll(TOKENS)) {
    const kind = ["comment", "string", "literal", "keyword"][match.slice(1).findIndex(Boolean)];
    parts.push(line.slice(done, match.index), el(`span.${kind}`, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, line.slice(done)];
}

const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));

// A name keeps its case.
const harmOf = ({ harm, name }) => (name && harm.startsWith(name) ? harm : capital(harm));

function sourceView(finding) {
  const frame = finding.stack[finding.own_frame];
  if (!frame?.line) return null;
  const { first, lines } = finding.excerpt ?? { lines: [] };
  const indent = Math.min(...lines.filter((line) => line.trim()).map((line) => line.search(/\S/)));
  const code = lines.map((line, index) =>
    el(
      first + index === frame.line ? "div.line.born" : "div.line",
      el("b", first + index),
      el("code", highlighted(line.slice(indent).trimEnd())),
    ),
  );
  const frames = finding.stack.map((one) =>
    el(
      "li",
      el("span.place", { title: one.file }, place(one)),
      ` in ${one.function} `,
      el("code", one.source),
    ),
  );
  return el(
    "div.source",
    el("div.file", { title: frame.file }, el("b", place(frame)), frame.function && ` in ${frame.function}`),
    code.length > 0 && el("div.code", { tabindex: 0 }, code),
    frames.length > 1 &&
      el("details", el("summary", `Call stack, ${counted(frames.length, "frame")}`), el("ol", frames)),
  );
}

// The heat map and the table of tensors have whynan's own numbers.
const stepOf = ({ step, chart_step: shown }) =>
  shown == null || shown === step ? `step ${step}` : `step ${shown} (whynan's step ${step})`;

function origin(finding) {
  const isRun = report.subject === "run";
  if (isRun && !finding.is_of_training && finding.birth.kind === "unrecorded") return "in an op that was not recorded";
  const isStored = !isRun && finding.op === "load";
  const noun = isStored ? "tensor " : finding.is_of_training ? "parameter " : finding.names_node ? "node " : "module ";
  return [
    finding.op && !isStored && !finding.is_of_training && el("b", whatRan(finding)),
    finding.name && [noun, el("code", finding.name)],
    isStored && finding.stack.length > 0 && `in ${finding.stack.map(place).join(" and ")}`,
    finding.iteration.length > 0 && `loop iteration ${finding.iteration.join(".")}`,
    finding.step != null && `${finding.is_of_training ? "from " : ""}${stepOf(finding)}`,
    (report.ranks?.count > 1 || finding.rank > 0) &&
      rankList(finding.ranks.length > 0 ? finding.ranks : [finding.rank]),
  ]
    .filter(Boolean)
    .flatMap((part, index) => [index > 0 && ", ", part]);
}

// Each arrow takes the colour of the value that travels along it.
function pathGraph(finding) {
  const { birth, growth, path, spread } = finding;
  if (path.length < 2) return null;
  const node = (kind, role, title, ...notes) =>
    el(
      `li.${kind}`,
      el(
        "div.node",
        el("small", role),
        el("b", title),
        notes.filter(Boolean).map((note) => el("span", { title: note.textContent ?? note }, note)),
      ),
    );
  const nodes = [];
  if (growth) {
    const steps = `steps ${span(growth.first_step, growth.last_step)}`;
    const band = report.history?.bands[report.history.growth?.row];
    nodes.push(
      node(
        "growth",
        "growth",
        `${number(growth.from)} → ${number(growth.to)}`,
        steps,
        band?.[2] === 1 && el("code", band[0]),
      ),
    );
  }
  let value = /NaN/.test(path[0].text) ? "nan" : "infinite";
  const frame = finding.stack[finding.own_frame];
  const element = birth.index?.length > 0 && `${birth.dtype}, at [${birth.index.join(", ")}]`;
  nodes.push(
    node(
      `birth.${value}`,
      "birth",
      `${whatRan(finding)} gives ${path[0].text}`,
      frame && place(frame),
      element,
    ),
  );
  path.slice(1).forEach((stop, index) => {
    const isSink = index === path.length - 2;
    const turns = value !== "nan" && /NaN/.test(stop.text);
    if (turns) value = "nan";
    const role = isSink ? "sink" : turns ? "turns NaN" : "reaches";
    nodes.push(
      node(
        isSink ? `sink.${value}` : value,
        role,
        stop.text,
        stop.file && place(stop),
        stop.source && el("code", stop.source),
      ),
    );
  });
  const branch =
    spread &&
    el(
      "p.spread",
      "Spread by ",
      el("b", spread.op),
      spread.file && ` (${place(spread)})`,
      ` to ${rankList(spread.ranks)}`,
    );
  return [el("ol.path", { "aria-label": "Path from birth to sink" }, nodes), branch];
}

function findingView(finding) {
  const fact = (term, ...text) => [el("dt", term), el("dd", ...text)];
  const where = origin(finding);
  const isPlaceOnly = report.subject !== "run" || finding.is_of_training;
  const experiment = finding.error?.experiment ?? finding.experiment;
  const facts = el(
    "dl.facts",
    where.length > 0 && fact(isPlaceOnly ? "Where" : finding.error ? "Lost" : "Born", where),
    finding.explanation &&
      fact(
        "Why",
        withCode(finding.explanation),
        finding.evidence === "inferred" && [" ", el("span.tag", "inferred")],
      ),
    // The explanation of a spike names its rows.
    finding.rows.length > 0 &&
      !finding.is_of_training &&
      fact(
        "Rows",
        `${finding.rows.join(", ")} of the batch`,
        finding.dataset_indices.length > 0 && `; dataset indices ${finding.dataset_indices.join(", ")}`,
      ),
    experiment && fact("Checked", experiment),
    finding.fix && fact("Fix", el("span.fix", withCode(finding.fix))),
    finding.reproducer &&
      fact("Repro", !finding.reproducer.endsWith(".py") && "No script; see ", el("code", finding.reproducer)),
  );
  return [el("div.finding", sourceView(finding), facts), pathGraph(finding)];
}

function headline() {
  if (report.findings.length > 0) return harmOf(report.findings[0]);
  if (report.verdict === "healthy")
    return { run: "No NaN or infinity did harm", scan: "No tensor has a fault", diff: "The two agree" }[
      report.subject
    ];
  if (report.errors.length > 0) return "Some input could not be read";
  if (report.subject !== "run")
    return report.verdict === "unchecked" ? "Not everything could be checked" : capital(report.summary ?? "");
  return report.ops === 0
    ? "Nothing could be watched"
    : "No fault was found, but part of the run was not watched";
}

function verdictSection() {
  const [root, ...others] = report.findings;
  const totals = report.summary
    ? [report.summary]
    : [
        `${counted(report.ops, "op")} checked`,
        report.shadowed_ops != null && `${grouped(Math.min(report.shadowed_ops, report.ops))} for rounding too`,
        report.steps > 0 && counted(report.steps, "step"),
        report.ranks?.count > 1 && counted(report.ranks.count, "rank"),
        report.program_status > 0 && `exit status ${report.program_status}`,
      ];
  const more = report.totals.findings - report.findings.length;
  const blindSpots = [
    ...report.errors.map((error) => ["error", error]),
    ...report.unwatched.map((gap) => [
      report.subject === "run" ? "unwatched" : "unchecked",
      gap.count > 1 ? `${gap.what} (${grouped(gap.count)})` : gap.what,
    ]),
    ...(report.cut_short ? [["cut short", report.cut_short]] : []),
    ...(report.running ? [["running", "the run is still going"]] : []),
    ...(report.thinned_events > 0
      ? [["thinned", `${counted(report.thinned_events, "old event")}: the charts show a sample of old steps`]]
      : []),
  ];
  return el(
    `section.card.${report.verdict}`,
    { id: "verdict" },
    el(
      "header",
      el("span.badge", report.verdict),
      el("h1", headline()),
      el("p.note", [root?.cause, ...totals].filter(Boolean).join(" · ")),
    ),
    root && findingView(root),
    others.map((finding) =>
      el(
        "details.also",
        el(
          "summary",
          el(`span.tag.${finding.severity}`, finding.severity),
          " ",
          harmOf(finding),
          el("span.note", " · ", origin(finding)),
        ),
        findingView(finding),
      ),
    ),
    more > 0 && el("p.note.also", `${counted(more, "more finding")}; see the table`),
    blindSpots.length > 0 &&
      el(
        "ul.gaps",
        blindSpots.map(([kind, text]) =>
          el("li", el(`span.tag.${kind === "error" ? "fault" : "warning"}`, kind), " ", text),
        ),
      ),
  );
}
