// One panel of a heat map: the cells, with the curve of their maximum above them.

const CEILING = 18; // of the curve
const CURVE = 72;
const TOP = CURVE + 14;
const AXIS = 24;
const MARGIN = 8; // on the right, for a ring
const LETTER = 7; // of a label, at most
const LABELLED_CELL = 48;
// By a Mark's number: its colour, its name in a legend, and its text in a cell.
const MARKS = [
  { colour: "card" },
  { colour: "finite", name: "finite, size unknown", text: "finite" },
  { colour: "mask", name: "a mask, left out", text: "mask" },
  { colour: "unblamed", name: "non-finite, not blamed", text: "not blamed" },
  { colour: "nan", name: "NaN or infinite", text: "NaN/inf" },
  { colour: "infinite", name: "infinity", text: "inf" },
  { colour: "nan", name: "NaN", text: "NaN" },
];
const markKey = (mark) => legendItem(MARKS[mark].colour, MARKS[mark].name);
// These yield to a magnitude in the same cell.
const isFaint = (mark) => mark <= Mark.mask;

// Merges each `by` columns.
function narrowed(lane, by) {
  const narrow = { ...emptyLane(Math.ceil(lane.sizes.length / by)), baseline: lane.baseline };
  lane.sizes.forEach((size, column) => addCell(narrow, Math.floor(column / by), size, lane.marks[column]));
  return narrow;
}

function envelope(lanes, columns) {
  const all = emptyLane(columns);
  for (const lane of lanes)
    lane.sizes.forEach((size, column) => addCell(all, column, size, lane.marks[column]));
  return all;
}

class HeatPanel {
  // `view` has the map, its shown rows, the kind of scale and the sizes in pixels.
  constructor(view, laneIndex, gutter, pick) {
    Object.assign(this, view, { laneIndex, gutter });
    this.by = Math.ceil(this.map.columns / this.width);
    this.columns = Math.ceil(this.map.columns / this.by);
    this.lanes = this.rows.map((row) => narrowed(row.lanes[laneIndex], this.by));
    // Gradients are often a thousandth of the activations, so one scale would flatten both.
    this.scale = this.scaleOf(this.lanes);
    this.all = envelope(this.lanes, this.columns);
    this.cellWidth = this.width / this.columns;
    this.bottom = TOP + this.rows.length * this.rowHeight;
    this.colours = palette();
    const title = this.map.titles[laneIndex];
    this.pen = this.newPen();
    this.overlay = this.newPen();
    this.tip = el("div.tip", { role: "status", hidden: "" });
    this.plot = el("div.plot", this.pen.canvas, this.overlay.canvas, this.tip, {
      tabindex: 0,
      role: "application",
      "aria-label": `${title}. Arrow keys move from cell to cell; Enter finds the row in the table.`,
      pointermove: (event) => this.point(event),
      pointerleave: () => this.show(null),
      focus: () => this.cursor || this.show(this.peak()),
      blur: () => this.show(null),
      click: (event) => this.point(event) && pick(this.rows[this.cursor.row]),
      keydown: (event) =>
        event.key === "Enter" && this.cursor ? pick(this.rows[this.cursor.row]) : this.move(event),
    });
    const heading = el(
      "header",
      el("h3", title),
      this.all.sizes.some((size) => size >= 0) && rampOf(this.scale),
    );
    Object.assign(heading.style, { marginLeft: `${gutter}px`, width: `${this.width}px` });
    this.node = el("div.panel", heading, this.plot);
    this.drawCells();
    this.drawCurveFrame();
    this.drawAxis();
    if (gutter > 60) this.drawLabels();
    for (const marker of this.map.markers) this.drawMarker(marker);
  }

  // Its origin is at the left of the cells.
  newPen() {
    const [width, height] = [this.gutter + this.width + MARGIN, this.bottom + AXIS];
    const canvas = el("canvas", {
      width: Math.round(width * devicePixelRatio),
      height: Math.round(height * devicePixelRatio),
    });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d");
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, Math.round(this.gutter * devicePixelRatio), 0);
    pen.font = `11px ${this.colours.colour("sans")}`;
    pen.textBaseline = "middle";
    return pen;
  }

  write(text, x, y, align, colour = "muted") {
    Object.assign(this.pen, { textAlign: align, fillStyle: this.colours.colour(colour) });
    this.pen.fillText(text, x, y);
  }

  xOf(position) {
    return ((position - this.map.start + 0.5) / this.map.width / this.by) * this.cellWidth;
  }

  drawCells() {
    const { pen, colours, rowHeight } = this;
    const snap = (pixels) => Math.round(pixels * devicePixelRatio) / devicePixelRatio;
    const marks = MARKS.map(({ colour }) => colours.colour(colour));
    const height = rowHeight - (rowHeight >= 8 ? 1 : 0);
    this.lanes.forEach((lane, row) => {
      const y = TOP + row * rowHeight;
      lane.sizes.forEach((size, column) => {
        const mark = lane.marks[column];
        if (size < 0 && !mark) return;
        const x = snap(column * this.cellWidth);
        const width = snap((column + 1) * this.cellWidth) - x - (this.cellWidth >= 12 ? 1 : 0);
        const share = this.scale.share(Math.max(size, 0), lane);
        const isPlain = size >= 0 && mark < Mark.flagged;
        pen.fillStyle = isPlain ? colours.shade(share) : marks[mark];
        pen.fillRect(x, y, width, height);
        if (isPlain && mark === Mark.unblamed) {
          pen.fillStyle = marks[mark];
          pen.fillRect(x, y, width, Math.ceil(height / 3));
        }
        if (width < LABELLED_CELL || height < 12) return;
        const text = isPlain ? number(size) : MARKS[mark].text;
        this.write(
          text,
          x + width / 2,
          y + height / 2 + 1,
          "center",
          (isPlain ? share > 0.55 : mark > Mark.unblamed) ? "card" : "text",
        );
      });
    });
  }

  drawCurveFrame() {
    const sizes = this.all.sizes.filter((size) => size > 0 && size < Infinity);
    if (sizes.length === 0) return;
    const low = Math.floor(Math.log10(Math.min(...sizes)));
    this.powers = [low, Math.max(Math.min(Math.ceil(Math.log10(Math.max(...sizes))), 308), low + 1)];
    this.powers.forEach((power, index) => {
      const y = index === 0 ? CURVE : CEILING;
      this.pen.fillStyle = this.colours.colour("rule");
      this.pen.fillRect(0, y, this.width, 1);
      this.write(number(10 ** power), -6, y, "right");
    });
    if (this.gutter > 150) this.write("largest of all", -6, (CURVE + CEILING) / 2, "right");
    this.drawCurve(this.pen, this.all, "curve");
    this.all.marks.forEach((mark, column) => {
      if (isFaint(mark)) return;
      this.pen.fillStyle = this.colours.colour(MARKS[mark].colour);
      this.pen.fillRect(column * this.cellWidth, CURVE + 4, Math.ceil(this.cellWidth), 4);
    });
  }

  // It breaks where nothing finite was recorded.
  drawCurve(pen, lane, colour) {
    if (!this.powers) return;
    const [low, high] = this.powers;
    Object.assign(pen, {
      strokeStyle: this.colours.colour(colour),
      lineWidth: 1.5,
      lineJoin: "round",
      lineCap: "round",
    });
    pen.beginPath();
    lane.sizes.forEach((size, column) => {
      if (size < 0) return;
      const x = (column + 0.5) * this.cellWidth;
      const y = CURVE - clamp((Math.log10(size) - low) / (high - low), 0, 1) * (CURVE - CEILING);
      if (!(lane.sizes[column - 1] >= 0)) pen.moveTo(x - 1, y);
      pen.lineTo(x, y);
    });
    pen.stroke();
  }

  drawAxis() {
    const { first, last, unit } = this.map;
    const least = Math.max(((last - first + 1) * 64) / this.width, 1);
    const stride = [1, 2, 5, 10]
      .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
      .find((one) => one >= least);
    for (let tick = 0; tick <= (last - first) / stride; tick++) {
      const position = (Math.ceil(first / stride) + tick) * stride;
      if (position > last) break;
      const x = this.xOf(position);
      this.write(
        position,
        Math.min(x, this.width - 3.5 * String(position).length),
        this.bottom + 14,
        "center",
      );
      this.pen.fillRect(Math.floor(x), this.bottom + 1, 1, 4);
    }
    this.write(unit, -12, this.bottom + 14, "right");
  }

  // Rows that are too thin for a label each are named by their block, such as layers.3.
  drawLabels() {
    const { pen, rowHeight } = this;
    pen.font = `11px ${this.colours.colour("mono")}`;
    const letters = Math.floor((this.gutter - 10) / pen.measureText("m").width);
    const taken = [];
    const label = (index, text, colour) => {
      const y = TOP + (index + 0.5) * rowHeight;
      if (taken.some((other) => Math.abs(other - y) < 11)) return;
      taken.push(y);
      this.write(escapeControls(text.length > letters ? `…${text.slice(1 - letters)}` : text), -8, y, "right", colour);
    };
    for (const marker of this.map.markers) {
      const index = this.rows.indexOf(marker.row);
      if (index >= 0) label(index, marker.row.name, marker.colour);
    }
    const blockOf = (row) => (rowHeight < 11 && row?.name.match(/^.*?[._/]\d+(?=[./])/)?.[0]) || row?.name;
    this.rows.forEach((row, index) => {
      if (rowHeight >= 11 || blockOf(row) !== blockOf(this.rows[index - 1]))
        label(index, blockOf(row), "muted");
    });
  }

  drawMarker({ row, lane, position, text, colour }) {
    if (position < this.map.first || position > this.map.last) return;
    const { pen } = this;
    const x = this.xOf(position);
    Object.assign(pen, {
      strokeStyle: this.colours.colour(colour),
      lineWidth: 1,
      font: `600 11px ${this.colours.colour("sans")}`,
    });
    if (this.columns === 1) return;
    pen.setLineDash([3, 3]);
    pen.beginPath();
    pen.moveTo(x, 0);
    pen.lineTo(x, this.cellWidth < LABELLED_CELL ? this.bottom : TOP);
    pen.stroke();
    pen.setLineDash([]);
    const fitsLeft = pen.measureText(text).width + 8 < x;
    const y = CEILING + (colour === "growth" ? 11 : -9);
    Object.assign(pen, {
      textAlign: fitsLeft ? "right" : "left",
      strokeStyle: this.colours.colour("card"),
      lineWidth: 3,
    });
    pen.strokeText(text, x + (fitsLeft ? -5 : 5), y);
    this.write(text, x + (fitsLeft ? -5 : 5), y, pen.textAlign, colour);
    const index = this.rows.indexOf(row);
    if (lane !== this.laneIndex || index < 0) return;
    pen.beginPath();
    const ring = Math.max(this.cellWidth, 12);
    const tall = Math.max(this.rowHeight, 12);
    pen.roundRect(x - ring / 2, TOP + (index + 0.5) * this.rowHeight - tall / 2, ring, tall, 6);
    for (const [strokeStyle, lineWidth] of [
      [this.colours.colour("card"), 5],
      [this.colours.colour(colour), 2.5],
    ]) {
      Object.assign(pen, { strokeStyle, lineWidth }).stroke();
    }
  }

  peak() {
    const largest = Math.max(...this.all.sizes);
    const column = this.all.sizes.indexOf(largest);
    return { row: this.lanes.findIndex((lane) => lane.sizes[column] === largest), column };
  }

  point(event) {
    const box = this.plot.getBoundingClientRect();
    const column = Math.floor((event.clientX - box.left - this.gutter) / this.cellWidth);
    let row = Math.floor((event.clientY - box.top - TOP) / this.rowHeight);
    // On the curve, the row that made it.
    if (row < 0) row = this.lanes.findIndex((lane) => lane.sizes[column] === this.all.sizes[column]);
    this.show(
      row >= 0 && row < this.rows.length ? { row, column: clamp(column, 0, this.columns - 1) } : null,
    );
    return this.cursor;
  }

  move(event) {
    const way = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!way) return;
    event.preventDefault();
    const { row, column } = this.cursor ?? this.peak();
    const stride = event.shiftKey ? 10 : 1;
    this.show({
      row: clamp(row + way[0] * stride, 0, this.rows.length - 1),
      column: clamp(column + way[1] * stride, 0, this.columns - 1),
    });
  }

  show(cursor) {
    const { overlay, map, tip } = this;
    this.cursor = cursor;
    overlay.clearRect(-this.gutter, 0, this.gutter + this.width + MARGIN, this.bottom + AXIS);
    tip.hidden = !cursor;
    if (!cursor) return;
    const { row, column } = cursor;
    const lane = this.lanes[row];
    const [x, y] = [column * this.cellWidth, TOP + row * this.rowHeight];
    this.drawCurve(overlay, lane, "text");
    overlay.lineWidth = 1;
    overlay.strokeRect(0, y - 0.5, this.width, this.rowHeight);
    overlay.strokeRect(x - 1, y - 2, this.cellWidth + 2, this.rowHeight + 3);
    const from = map.start + column * this.by * map.width;
    const [first, last] = [Math.max(from, map.first), Math.min(from + this.by * map.width - 1, map.last)];
    const [size, mark] = [lane.sizes[column], lane.marks[column]];
    fill(
      tip,
      el("b", this.rows[row].name),
      this.rows[row].detail && el("code", this.rows[row].detail),
      el("span", `${map.unit}${first === last ? "" : "s"} ${span(first, last)}`),
      size >= 0 &&
        el(
          "span",
          `${map.measure} `,
          el("b", number(size)),
          map.hasGrowth && size > 0 && `, ${number(size / lane.baseline, 2)}× its early level`,
        ),
      mark > 0 && el("span", markKey(mark)),
      size < 0 && mark === 0 && el("span", "nothing recorded"),
    );
    const left = this.gutter + x + Math.min(this.cellWidth, 40) + 12;
    const fits = left + tip.offsetWidth < this.gutter + this.width;
    tip.style.left = `${fits ? left : Math.max(this.gutter + x - tip.offsetWidth - 12, 0)}px`;
    tip.style.top = `${y + this.rowHeight + 8}px`;
  }
}
