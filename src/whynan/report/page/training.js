// How the run trained: four charts on one step axis, and the table by parameter.

// `hasZero` keeps the scale linear, with 0 on it. A sampled figure is missing at most steps.
const FIGURES = [
  { field: "loss", title: "Loss", height: 104 },
  { field: "gradient", title: "Gradient norm", height: 62, isSampled: true },
  { field: "rate", title: "Learning rate", height: 40, hasZero: true },
  { field: "update", title: "Update size", height: 62, isSampled: true },
];
const PLOT = { left: 58, right: 10, flags: 12, title: 28, axis: 26, tickRoom: 76, letter: 6.5 };
const LEAST_LOG_RATIO = 30;
const CURVE_COLOURS = 8;

const varies = (items, key) => items.some((item) => key(item) !== key(items[0]));
const hasSeveralProcessesInARank = (learners) =>
  new Set(learners.map((one) => `${one.rank} ${one.pid}`)).size > new Set(learners.map((one) => one.rank)).size;

function unpackCurves(packed) {
  const [byRank, byOptimizer] = ["rank", "optimizer"].map((field) => varies(packed, (one) => one[field]));
  const byProcess = hasSeveralProcessesInARank(packed);
  return packed.map((curve, index) => ({
    name: [
      byRank && `rank ${curve.rank}`,
      byProcess && `process ${curve.pid}`,
      byOptimizer && `optimizer ${curve.optimizer}`,
    ]
      .filter(Boolean)
      .join(", "),
    colour: `series${index % CURVE_COLOURS}`,
    points: curve.points.map(([step, steps, shown, loss, highest, gradient, rate, update]) => ({
      step,
      steps,
      shown,
      loss,
      highest,
      gradient,
      rate,
      update,
    })),
  }));
}

// `share` places a value between 0 and 1. On a log scale, 0 lies on the floor, below all else.
function figureScale(values, hasZero) {
  const positive = values.filter((value) => value > 0);
  const [least, low, high] = [Math.min(...positive), Math.min(...values), Math.max(...values)];
  if (!hasZero && low >= 0 && high / least > LEAST_LOG_RATIO) {
    const floor = low === 0 ? 0.15 : 0;
    const logShare = (value) => (Math.log(value) - Math.log(least)) / (Math.log(high) - Math.log(least));
    const share = (value) => (value > 0 ? floor + (1 - floor) * logShare(value) : 0);
    return { low, high, middle: 10 ** Math.round((Math.log10(least) + Math.log10(high)) / 2), isLog: true, share };
  }
  const from = hasZero ? Math.min(low, 0) : low;
  // Halved, since the range itself may overflow.
  const range = high / 2 - from / 2;
  return { low: from, high, middle: Number((from + range).toPrecision(3)), share: (value) => (range > 0 ? (value / 2 - from / 2) / range : 0) };
}

// [step, label] at round numbers of the trainer's, which may jump or start again.
function stepTicks(axis, most) {
  const rough = Math.max((axis.at(-1)[0] - axis[0][0]) / most, 1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const spacing = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough * 0.999);
  const ticks = [];
  axis.forEach(([step, shown], index) => {
    const ahead = Math.ceil(shown / spacing) * spacing - shown;
    const isInColumn = step + ahead < (axis[index + 1]?.[0] ?? step + 1);
    if (isInColumn && !(step + ahead - ticks.at(-1)?.[0] < rough * 0.9)) ticks.push([step + ahead, shown + ahead]);
  });
  return ticks.length > 0 ? ticks : [axis[0]];
}

class TrainingCharts {
  constructor(training, curves) {
    Object.assign(this, { curves, axis: training.axis, first: training.axis[0][0], last: training.axis.at(-1)[0] });
    const points = curves.flatMap((curve) => curve.points);
    this.steps = [...new Set(points.map((point) => point.step))].sort((a, b) => a - b);
    this.column = this.axis.length > 1 ? this.axis[1][0] - this.first : 1;
    this.findings = report.findings.filter(({ step }) => step != null && step >= this.first && step <= this.last);
    this.bottom = this.findings.length > 0 ? PLOT.flags : 0;
    this.panels = FIGURES.flatMap((figure) => {
      const values = points
        .flatMap((point) => [point[figure.field], figure.field === "loss" ? point.highest : null])
        .filter((value) => value != null);
      if (values.length === 0) return [];
      this.bottom += PLOT.title + figure.height;
      return { ...figure, floor: this.bottom, scale: figureScale(values, figure.hasZero) };
    });
    this.picture = el("div");
    this.tip = el("div.tip", { role: "status", hidden: "" });
    this.rule = el("div.rule", { hidden: "" });
    this.node = el("div.curves", this.picture, this.rule, this.tip, {
      tabindex: 0,
      role: "application",
      "aria-label": "Training by step. Arrow keys move from step to step.",
      pointermove: (event) => this.point(event),
      pointerleave: () => this.show(null),
      focus: () => this.cursor ?? this.show(this.indexAt(this.findings[0]?.step ?? this.last)),
      blur: () => this.show(null),
      keydown: (event) => this.move(event),
    });
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(this.node);
  }

  xOf(step) {
    const share = this.last > this.first ? (step - this.first) / (this.last - this.first) : 0.5;
    return PLOT.left + share * (this.width - PLOT.left - PLOT.right);
  }

  draw() {
    const width = Math.max(this.node.clientWidth, 240);
    if (width === this.width) return;
    this.width = width;
    const ticks = stepTicks(this.axis, (width - PLOT.left) / PLOT.tickRoom).map(([step, shown]) => {
      const x = this.xOf(step);
      const label = grouped(shown);
      const fits = x + (label.length * PLOT.letter) / 2 < width;
      return el("text.tick", label, { x: fits ? x : width, y: this.bottom + 17, "text-anchor": fits ? "middle" : "end" });
    });
    const size = { width, height: this.bottom + PLOT.axis };
    fill(this.picture, el("svg.chart", size, this.panels.map((panel) => this.panelView(panel)), ticks, this.flags()));
  }

  panelView(panel) {
    const { title, floor, height, scale } = panel;
    const hasMiddle = !panel.hasZero && Math.abs(scale.share(scale.middle) - 0.5) < 0.3;
    const level = (y, value) => [
      el("line", { x1: PLOT.left, x2: this.width - PLOT.right, y1: y, y2: y }),
      svgText(number(value), PLOT.left - 7, y + 4, "end"),
    ];
    return el(
      "g",
      { "data-figure": panel.field },
      el("text.title", title, scale.isLog && el("tspan", " log scale"), { x: PLOT.left, y: floor - height - 6 }),
      level(floor, scale.low),
      scale.high > scale.low && level(floor - height, scale.high),
      hasMiddle && level(floor - height * scale.share(scale.middle), scale.middle),
      this.curves.map((curve) => this.curveView(curve, panel)),
    );
  }

  // No line crosses steps without a figure. A point with no neighbour is a dot.
  curveView({ points, colour }, { field, floor, height, scale, isSampled }) {
    const at = (point, value) => `${this.xOf(point.step).toFixed(1)},${(floor - height * scale.share(value)).toFixed(1)}`;
    const joins = (point, next) =>
      point?.[field] != null &&
      next?.[field] != null &&
      (!isSampled || next.step - point.step <= Math.max(point.steps, 2 * this.column));
    let [line, dots, peaks] = ["", "", ""];
    points.forEach((point, index) => {
      if (point[field] == null) return;
      const here = at(point, point[field]);
      if (joins(points[index - 1], point)) line += `L${here}`;
      else if (joins(point, points[index + 1])) line += `M${here}`;
      else dots += `M${here}h0`;
      if (field === "loss" && point.highest != null) peaks += `M${here}L${at(point, point.highest)}`;
    });
    return Object.entries({ peaks, trace: line, dots }).map(([kind, d]) => d && el(`path.${kind}.${colour}`, { d }));
  }

  // Each finding has a line. It has a label unless that would cover an earlier finding's.
  flags() {
    const taken = [];
    return this.findings.map((finding) => {
      const x = this.xOf(finding.step);
      const text = `${finding.cause}, step ${finding.chart_step ?? finding.step}`;
      const length = text.length * PLOT.letter;
      const start = clamp(x - length / 2, PLOT.left - 12, this.width - length);
      const isFree = taken.every(([from, to]) => start > to || start + length < from);
      if (isFree) taken.push([start, start + length]);
      return el(
        `g.flag.${finding.severity}`,
        el("line", { x1: x, x2: x, y1: 14, y2: this.bottom }),
        isFree && svgText(text, start + length / 2, 10, "middle"),
      );
    });
  }

  // Of the last point that begins by this step.
  indexAt(step) {
    return Math.max(this.steps.findLastIndex((one) => one <= step), 0);
  }

  point({ clientX }) {
    const x = clientX - this.node.getBoundingClientRect().left;
    const distance = (index) => Math.abs(this.xOf(this.steps[index]) - x);
    this.show(this.steps.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0));
  }

  move(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!by) return;
    event.preventDefault();
    this.show(clamp((this.cursor ?? 0) + by, 0, this.steps.length - 1));
  }

  show(index) {
    this.cursor = index;
    this.tip.hidden = this.rule.hidden = index == null;
    if (index == null) return;
    this.draw();
    const step = this.steps[index];
    const here = this.curves
      .map((curve) => ({ curve, point: curve.points.findLast((point) => point.step <= step) }))
      .filter(({ point }) => point && step - point.step < point.steps);
    const own = here.find(({ point }) => point.step === step).point;
    const figures = (point) =>
      this.panels
        .filter(({ field }) => point[field] != null)
        .map(({ field, title }) => {
          const highest = field === "loss" && point.highest != null ? `, at most ${number(point.highest)}` : "";
          return el("div", `${title.toLowerCase()} `, el("b", number(point[field])), highest);
        });
    // Of many curves, those with the highest loss.
    const height = ({ point }) => point.highest ?? point.loss ?? -Number.MAX_VALUE;
    const shown = here.length > 3 ? here.sort((a, b) => height(b) - height(a)).slice(0, 3) : here;
    fill(
      this.tip,
      el("b", own.steps > 1 ? `${grouped(own.steps)} steps from ${own.shown}` : `step ${own.shown}`),
      this.findings
        .filter((finding) => this.indexAt(finding.step) === index)
        .map((finding) => el(`div.said.${finding.severity}`, finding.harm)),
      shown.map(({ curve, point }) => [curve.name && legendItem(curve.colour, curve.name), figures(point)]),
      here.length > shown.length && el("span.note", `and ${grouped(here.length - shown.length)} more`),
    );
    const x = this.xOf(step);
    const left = x + 14 + this.tip.offsetWidth < this.width ? x + 14 : Math.max(x - 14 - this.tip.offsetWidth, 0);
    Object.assign(this.rule.style, { left: `${x}px`, height: `${this.bottom}px` });
    Object.assign(this.tip.style, { left: `${left}px`, top: `${PLOT.title}px` });
  }
}

function trainingSection() {
  const { training } = report;
  if (!training) return null;
  const curves = unpackCurves(training.curves);
  const charts = new TrainingCharts(training, curves);
  if (charts.panels.length === 0) return null;
  const note = [
    training.axis.some(([step, shown]) => step !== shown) ? "By the trainer's step" : "By step",
    "gradient norm and update size (over the weights' norm) are estimated, in sampled steps",
    training.all_curves > curves.length && `${curves.length} of ${grouped(training.all_curves)} curves fit`,
  ];
  const legend =
    curves.length > 1 &&
    el(
      "div.legend",
      curves.slice(0, CURVE_COLOURS).map((curve) => legendItem(curve.colour, curve.name)),
      curves.length > CURVE_COLOURS && `and ${grouped(curves.length - CURVE_COLOURS)} more`,
    );
  return section("training", "Training", note.filter(Boolean).join("; "), legend, charts.node);
}

function parameterSection() {
  const packed = report.training?.parameters ?? [];
  if (packed.length === 0) return null;
  const rows = packed.map(([name, type, optimizer, ranks, elements, ...figures]) => {
    const [size, gradient, update, moved, lost, largest] = figures.map(numeric);
    const findings = report.findings.filter((finding) => finding.is_of_training && name && finding.name === name);
    const words = [name, type, ...findings.map((finding) => finding.cause)].join(" ").toLowerCase();
    return { name, type, optimizer, ranks, elements, size, gradient, update, moved, lost, largest, findings, words };
  });
  const hasOptimizers = varies(rows, (row) => row.optimizer);
  const hasRanks = report.ranks?.count > 1;
  const share = (value) => (value > 0 && value < 1e-4 ? "<0.01%" : `${number(100 * value)}%`);
  const columns = [
    {
      title: "Parameter",
      key: (row) => row.name,
      cell: (row) => [
        el("code.name", row.name),
        row.findings.map((finding) => el(`span.tag.${finding.severity}`, finding.cause)),
      ],
    },
    numberColumn("Optimizer", (row) => (hasOptimizers ? row.optimizer : null), String),
    { title: "On", key: (row) => (hasRanks ? row.ranks : "") },
    { title: "Type", key: (row) => row.type },
    numberColumn("Elements", (row) => row.elements, grouped),
    numberColumn("Weight", (row) => row.size),
    numberColumn("Gradient", (row) => row.gradient),
    numberColumn("Update", (row) => row.update),
    numberColumn("Update / weight", (row) => (row.size > 0 ? row.update / row.size : null)),
    numberColumn("Largest update / rate", (row) => row.largest),
    numberColumn("Moved", (row) => row.moved, share),
    numberColumn("Rounded away", (row) => row.lost, share),
  ];
  const table = new Table(rows, columns, { label: "Search the parameters" }).filter();
  const note = "Root mean squares of sampled elements: the last weight, and the gradient and update of an average step";
  return section(
    "parameters",
    "Parameters",
    note + firstOf(rows.length, report.training.all_parameters),
    rows.length > table.pageRows && el("div.controls", table.search),
    table.node,
    rows.length > table.pageRows && table.pager,
  );
}
