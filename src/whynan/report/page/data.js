// Unpacks what report/html.cc wrote.

const [report, packedTable] = JSON.parse(document.getElementById("data").textContent);

const DIGITS = new Map(
  [..."ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"].map((d, i) => [d, i]),
);
const Mark = { none: 0, finite: 1, mask: 2, unblamed: 3, flagged: 4, infinite: 5, nan: 6 };

// A size of -1 was not measured.
const emptyLane = (columns) => ({
  sizes: new Float64Array(columns).fill(-1),
  marks: new Uint8Array(columns),
});

function addCell(lane, column, size, mark) {
  lane.sizes[column] = Math.max(lane.sizes[column], size);
  lane.marks[column] = Math.max(lane.marks[column], mark);
}

function unpackLane(text, columns) {
  const lane = emptyLane(columns);
  const double = new DataView(new ArrayBuffer(8));
  for (let column = 0; column < text.length / 4; column++) {
    let bits = 0;
    for (let digit = 0; digit < 4; digit++) bits = bits * 64 + DIGITS.get(text[4 * column + digit]);
    double.setUint32(0, (bits >> 3) << 10);
    const size = double.getFloat64(0);
    addCell(lane, column, Number.isNaN(size) ? -1 : size, bits & 7);
  }
  return lane;
}

function unpackHistogram(packed) {
  if (!packed) return null;
  const [min, max, values, leastPower, powers, step] = packed;
  const heights = (text) => [...text].map((digit) => DIGITS.get(digit) / 63);
  return { min, max, values: heights(values), leastPower, powers: heights(powers), step };
}

const tensors = packedTable.rows.map((cells) => {
  const [name, file, op, type, note] = cells.slice(1, 6).map((index) => packedTable.texts[index]);
  const [severity, shape, step, health, histogram, difference, site] = cells.slice(6);
  const [count, nan, negInf, posInf, negative, zero, positive, largest, min, max, mean, deviation] =
    health.map(numeric);
  const [absolute, relative] = difference?.map(numeric) ?? [];
  const phase = site ? packedTable.texts[site[0]] : "";
  return {
    order: cells[0],
    name,
    file,
    op,
    type,
    note,
    severity,
    shape,
    step,
    phase,
    histogram,
    absolute,
    relative,
    count,
    nan,
    negInf,
    posInf,
    negative,
    zero,
    positive,
    min,
    max,
    mean,
    deviation,
    peak: site ? numeric(site[1]) : largest,
    peakStep: site?.[2],
    earliest: site?.[3],
    words: [name, file, op, type, note, phase, nan && "nan", (negInf || posInf) && "inf"]
      .filter(Boolean)
      .join(" ")
      .toLowerCase(),
  };
});
tensors.sort((a, b) => a.order - b.order);
