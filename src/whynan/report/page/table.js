// Tables that search, sort and turn pages, and the one of tensors.

// A column has a `title`, a `cell(row)`, and a `key(row)` to sort by. It is left out if no row has a key.
class Table {
  constructor(rows, columns, { detail, label, pageRows = 10 } = {}) {
    Object.assign(this, { rows, detail, pageRows, sorted: rows, page: 0, opened: new Set() });
    this.columns = columns.filter(({ key }) => rows.some((row) => (key(row) ?? "") !== ""));
    this.heads = this.columns.map((column, index) =>
      el(
        column.isNumber ? "th.number" : "th",
        { scope: "col" },
        el("button", column.title, { click: () => this.sort(index) }),
      ),
    );
    this.body = el("tbody");
    this.search = el("input", {
      type: "search",
      placeholder: "Search",
      "aria-label": label ?? "Search",
      input: () => this.filter(),
    });
    this.status = el("span.note", { role: "status" });
    this.turners = [
      ["Previous", -1],
      ["Next", 1],
    ].map(([text, by]) => el("button", text, { click: () => this.draw(this.page + by) }));
    this.pager = el("div.pager", this.status, rows.length > this.pageRows && this.turners);
    this.node = el("div.scroller", el("table", el("thead", el("tr", this.heads)), this.body));
  }

  // Each click goes on: numbers falling or text rising, the reverse, the first order. Blanks stay last.
  sort(index) {
    const { key, isNumber } = this.columns[index];
    const cycle = isNumber ? ["descending", "ascending"] : ["ascending", "descending"];
    const way = cycle[cycle.indexOf(this.heads[index].getAttribute("aria-sort")) + 1];
    for (const head of this.heads) head.removeAttribute("aria-sort");
    this.sorted = this.rows;
    if (way) {
      this.heads[index].setAttribute("aria-sort", way);
      const comparable = (value) =>
        typeof value === "string"
          ? value.replace(/\d+/g, (digits) => digits.padStart(12, "0"))
          : Number.isNaN(value)
            ? Infinity
            : value;
      const keyed = this.rows.map((row) => [comparable(key(row) ?? ""), row]);
      const sign = way === "ascending" ? 1 : -1;
      keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * ((a > b) - (a < b)));
      this.sorted = keyed.map(([, row]) => row);
    }
    this.filter();
  }

  filter() {
    const matches = matcher(this.search.value);
    this.shown = this.sorted.filter((row) => matches(row.words ?? ""));
    this.draw(0);
    return this;
  }

  draw(page) {
    const pages = Math.ceil(this.shown.length / this.pageRows);
    this.page = clamp(page, 0, pages - 1);
    const first = this.page * this.pageRows;
    const rows = this.shown.slice(first, first + this.pageRows);
    fill(
      this.body,
      rows.map((row) => this.rowView(row)),
    );
    fill(
      this.status,
      rows.length > 0
        ? `${span(grouped(first + 1), grouped(first + rows.length))} of ${grouped(this.shown.length)}`
        : "No row matches",
    );
    this.turners[0].setAttribute("aria-disabled", this.page === 0);
    this.turners[1].setAttribute("aria-disabled", this.page >= pages - 1);
  }

  rowView(row) {
    const line = el(
      "tr",
      this.columns.map(({ cell, key, isNumber }) => el(isNumber ? "td.number" : "td", (cell ?? key)(row))),
    );
    if (!this.detail) return line;
    const more = el("tr.detail");
    const show = () => {
      more.hidden = !this.opened.has(row);
      line.setAttribute("aria-expanded", !more.hidden);
      if (!more.hidden) fill(more, el("td", { colspan: this.columns.length }, this.detail(row)));
    };
    const toggle = () => {
      if (!this.opened.delete(row)) this.opened.add(row);
      show();
    };
    line.tabIndex = 0;
    line.addEventListener("click", toggle);
    line.addEventListener("keydown", ({ key }) => key === "Enter" && toggle());
    show();
    return [line, more];
  }
}

const numberColumn = (title, key, text = number) => ({
  title,
  key,
  cell: (row) => (key(row) == null ? "" : text(key(row))),
  isNumber: true,
});

function tensorDetail(tensor) {
  const facts = [
    ["Holds", classesOf(tensor).map(([style, ...rest]) => legendItem(style, classText([style, ...rest])))],
    [
      "Range",
      tensor.min <= tensor.max &&
        tensor.min != null &&
        `${number(tensor.min, 6)} to ${number(tensor.max, 6)}`,
    ],
    ["Peak", tensor.peakStep != null && `${number(tensor.peak, 6)} at step ${tensor.peakStep}`],
    ["In", tensor.file],
  ];
  return el(
    "div.figures",
    el(
      "dl.facts",
      facts.filter(([, text]) => text).map(([term, text]) => [el("dt", term), el("dd", text)]),
    ),
    histogramCharts(tensor),
  );
}

function tensorTable() {
  const hasSites = tensors.some((tensor) => tensor.op);
  const hasFiles = report.subject === "scan" && tensors.some((tensor) => tensor.file !== tensors[0].file);
  const badShare = ({ nan, negInf, posInf, count }) =>
    (Math.abs(nan) + Math.abs(negInf) + Math.abs(posInf)) / (count || 1);
  const finite = (value) => (Number.isFinite(value) ? value : null);
  const name = (tensor) => [
    el("code.name", tensor.name || baseName(tensor.file)),
    (tensor.severity > 0 || tensor.note) &&
      el(
        `span.tag.${["none", "warning", "fault"][tensor.severity]}`,
        tensor.note || (tensor.nan ? "NaN" : tensor.posInf || tensor.negInf ? "inf" : "differs"),
      ),
  ];
  const columns = [
    {
      title: hasSites ? "Module or line" : "Tensor",
      key: (tensor) => tensor.name || tensor.file || tensor.op,
      cell: name,
    },
    {
      title: "File",
      key: (tensor) => (hasFiles ? tensor.file : ""),
      cell: (tensor) => el("span.note", { title: tensor.file }, baseName(tensor.file)),
    },
    {
      title: "Op",
      key: (tensor) => tensor.op,
      cell: (tensor) => [
        el("span.op", { title: tensor.op }, tensor.op),
        tensor.phase !== "forward" && el("span.note", " ", tensor.phase),
      ],
    },
    {
      title: "Line",
      key: (tensor) => (hasSites && tensor.name ? baseName(tensor.file) : ""),
      cell: (tensor) => tensor.name && el("span.note", baseName(tensor.file)),
    },
    { title: "Type", key: (tensor) => tensor.type },
    {
      title: "Shape",
      key: (tensor) => tensor.shape?.reduce((a, b) => a * b, 1),
      cell: ({ shape }) => shape && (shape.join("×") || "scalar"),
      isNumber: true,
    },
    numberColumn("Step", (tensor) => tensor.step, String),
    {
      title: "Health",
      key: (tensor) =>
        tensor.nan == null && !tensor.severity ? null : tensor.severity + badShare(tensor) / 2,
      cell: pill,
      isNumber: true,
    },
    numberColumn("Abs. error", (tensor) => tensor.absolute),
    numberColumn("Rel. error", (tensor) => tensor.relative),
    numberColumn(report.history ? "Peak" : "Largest", (tensor) => tensor.peak),
    numberColumn("Mean", (tensor) => finite(tensor.mean)),
    numberColumn("Std", (tensor) => finite(tensor.deviation)),
    {
      title: "Histogram",
      key: ({ histogram }) => histogram && histogram[1] - histogram[0],
      cell: (tensor) => sparkline(tensor.histogram),
      isNumber: true,
    },
  ];
  const table = new Table(tensors, columns, {
    detail: tensorDetail,
    label: "Search the tensors",
    pageRows: 25,
  });
  if (tensors[0]?.severity > 0 && tensors[0].histogram) table.opened.add(tensors[0]);
  return table.filter();
}

function tensorSection(table) {
  if (tensors.length === 0) return null;
  const leftOut = report.totals.rows - tensors.length;
  const note = [
    report.history ? "Each op's first bad output, or else its last summarised one" : "The problems first",
    leftOut > 0 && `${counted(leftOut, "more row")}, with later problems or smaller peaks, did not fit`,
  ];
  const keys = el(
    "div.legend",
    CLASSES.map(([, style, label]) => legendItem(style, label)),
    tensors.some((tensor) => tensor.nan != null && tensor.positive == null) && legendItem("finite", "finite"),
  );
  return section(
    "tensors",
    "Tensors",
    note.filter(Boolean).join("; "),
    el("div.controls", table.search, keys),
    table.node,
    table.pager,
  );
}
