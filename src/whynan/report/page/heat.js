// The heat map's section. A map has rows of lanes, one for each title, over the positions `first` to `last`.

const isFilled = (lane, from = 0) =>
  lane.sizes.some((size, column) => column >= from && (size >= 0 || lane.marks[column] > 0));

function mapOfRun(history, packed) {
  const { first, last, width } = packed;
  const start = first - (first % width);
  const columns = Math.floor((last - start) / width) + 1;
  const rows = packed.rows.map((lanes, index) => {
    const [name, other, count] = history.bands[index];
    const detail = count > 1 ? `and ${count - 1} more, to ${other}` : other;
    const row = {
      name,
      detail,
      isLine: count === 1 && other !== "",
      lanes: lanes.map((lane) => unpackLane(lane, columns)),
    };
    for (const lane of row.lanes) lane.baseline = baselineOf(lane);
    // Such as the lines that build the model.
    row.isSetUp =
      history.has_steps &&
      first === 0 &&
      row.isLine &&
      !row.lanes.some((lane) => isFilled(lane, 1) || lane.marks[0] > Mark.mask);
    return row;
  });
  const unit = history.has_steps ? "step" : "call";
  const marker = (spot, colour, text) =>
    spot && { ...spot, row: rows[spot.row], colour, text: `${text}, ${unit} ${spot.position}` };
  const markers = [
    marker(history.growth, "growth", "growth begins"),
    marker(history.fault, "nan", "first bad value"),
  ].filter(Boolean);
  return {
    first,
    last,
    width,
    start,
    columns,
    rows,
    unit,
    markers,
    titles: ["Forward", "Gradient"],
    measure: "largest magnitude",
    hasGrowth: columns > 3,
  };
}

// These give a size and a mark.
function errorCell({ relative = -1 }) {
  if (Number.isFinite(relative)) return [relative, Mark.none];
  return [-1, relative === Infinity ? Mark.infinite : Mark.nan];
}

function magnitudeCell({ peak, severity, nan, posInf, negInf, note }) {
  if (severity === 0) return /mask/.test(note) ? [-1, Mark.mask] : [peak ?? -1, Mark.none];
  return [peak ?? -1, nan ? Mark.nan : posInf || negInf ? Mark.infinite : Mark.none];
}

// Tensors whose names differ only in a layer's number share a row.
function mapOfLayers() {
  const isDiff = tensors.some((tensor) => tensor.relative != null);
  const measure = isDiff ? "largest relative error" : "largest magnitude";
  const titles = tensors.some((tensor) => tensor.op) ? ["Forward", "Gradient"] : ["Tensors"];
  const layered = [];
  for (const tensor of tensors) {
    const parts = tensor.name.match(/^((?:.*?[._/-])?)(\d{1,3})((?:[./].*)?)$/);
    if (parts)
      layered.push({
        tensor,
        name: `${parts[1]}*${parts[3].replace(/\.\d+\./g, ".*.")}`,
        layer: Number(parts[2]),
      });
  }
  const columns = layered.reduce((most, { layer }) => Math.max(most, layer + 1), 0);
  const rows = new Map();
  for (const { tensor, name, layer } of layered) {
    if (!rows.has(name)) rows.set(name, { name, lanes: titles.map(() => emptyLane(columns)) });
    if (rows.size > 512) return null;
    const lane = rows.get(name).lanes[tensor.op.startsWith("backward") ? 1 : 0];
    addCell(lane, layer, ...(isDiff ? errorCell(tensor) : magnitudeCell(tensor)));
  }
  if (columns < 2 || layered.length < 2 * rows.size) return null;
  const sorted = [...rows.values()].sort((a, b) => (a.name < b.name ? -1 : 1));
  return {
    first: 0,
    last: columns - 1,
    width: 1,
    start: 0,
    columns,
    rows: sorted,
    unit: "layer",
    markers: [],
    titles,
    measure,
  };
}

function markLegend(lanes) {
  const seen = new Set();
  for (const lane of lanes) {
    lane.marks.forEach((mark, column) => {
      if (!isFaint(mark) || lane.sizes[column] < 0) seen.add(mark);
    });
  }
  const keys = [...seen].sort((a, b) => b - a);
  return el(
    "div.legend",
    keys.map((mark) => (mark ? markKey(mark) : legendItem("blank", "nothing recorded"))),
  );
}

function heatSection(findInTable) {
  const { history } = report;
  const whole = history ? history.whole.rows.length > 0 && mapOfRun(history, history.whole) : mapOfLayers();
  if (!whole) return null;
  const closeUp = history?.close_up && mapOfRun(history, history.close_up);
  const state = { map: closeUp || whole, scale: magnitudeScale, matches: () => true, showsSetUp: false };
  const body = el("div.panels");
  const legend = el("div");
  const pick = (row) => findInTable(row.name.replaceAll("*", " "));

  function draw() {
    const { map } = state;
    const rows = map.rows.filter(
      (row) =>
        row.lanes.some((lane) => isFilled(lane)) &&
        (state.showsSetUp || !row.isSetUp) &&
        state.matches(`${row.name} ${row.detail ?? ""}`.toLowerCase()),
    );
    const shown = map.titles
      .map((_, index) => index)
      .filter((index) => rows.some((row) => isFilled(row.lanes[index])));
    fill(legend, markLegend(rows.flatMap((row) => shown.map((lane) => row.lanes[lane]))));
    if (rows.length === 0) return fill(body, el("p.note", "No row matches."));
    const room = Math.max(body.clientWidth, 240);
    const labels = Math.round(
      clamp(LETTER * Math.max(...rows.map((row) => row.name.length)) + 12, 70, Math.min(room * 0.36, 290)),
    );
    const isPaired = shown.length === 2 && room > 760;
    const width = Math.min(
      Math.floor(isPaired ? (room - labels - 54) / 2 : room - labels) - MARGIN,
      Math.max(map.columns * 110, 340),
    );
    const rowHeight =
      rows.length <= 60
        ? clamp(Math.floor(440 / rows.length), 12, 22)
        : clamp(Math.floor(640 / rows.length), 2, 8);
    const view = { map, rows, scaleOf: state.scale, width, rowHeight };
    fill(
      body,
      shown.map((lane, index) => new HeatPanel(view, lane, isPaired && index > 0 ? 54 : labels, pick).node),
    );
  }

  const set = (name) => (value) => {
    state[name] = value;
    draw();
  };
  let drawnWidth;
  new ResizeObserver(() => {
    if (drawnWidth !== body.clientWidth) requestAnimationFrame(draw);
    drawnWidth = body.clientWidth;
  }).observe(body);
  document.addEventListener("theme", draw);
  const controls = el(
    "div.controls",
    closeUp &&
      switcher(
        "Steps",
        { [`Steps ${span(closeUp.first, closeUp.last)}`]: closeUp, "Whole run": whole },
        set("map"),
      ),
    whole.hasGrowth &&
      switcher("Colour by", { Magnitude: magnitudeScale, "Against early level": growthScale }, set("scale")),
    el("input", {
      type: "search",
      placeholder: "Filter rows",
      "aria-label": "Filter the heat map's rows",
      input: ({ target }) => set("matches")(matcher(target.value)),
    }),
    whole.rows.some((row) => row.isSetUp) &&
      el(
        "label",
        el("input", { type: "checkbox", change: ({ target }) => set("showsSetUp")(target.checked) }),
        "Set-up lines",
      ),
    legend,
  );
  const rowsAre = whole.rows.every((row) => row.isLine) ? "line" : "module";
  const title = history
    ? `Magnitude by ${rowsAre}${whole.columns > 1 ? ` and ${whole.unit}` : ""}`
    : `${capital(whole.measure)} by layer`;
  const note =
    history &&
    `Each cell is the largest finite value in any output${history.has_steps || whole.columns === 1 ? "" : "; with no steps, a column is each op's nth call"}`;
  return section("heat", title, note, controls, body);
}
