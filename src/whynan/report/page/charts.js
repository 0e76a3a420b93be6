// Health pills, histograms and the loss scale.

const CLASSES = [
  ["nan", "nan", "NaN"],
  ["negInf", "neg-inf", "-inf"],
  ["negative", "negative", "negative"],
  ["zero", "zero", "zero"],
  ["positive", "positive", "positive"],
  ["posInf", "infinite", "+inf"],
];

// [style, label, count] for each class of value in the tensor. A count of -1 means some.
function classesOf(tensor) {
  const parts = CLASSES.filter(([field]) => tensor[field]).map(([field, style, label]) => [
    style,
    label,
    tensor[field],
  ]);
  if (tensor.nan == null)
    return parts.length > 0
      ? parts
      : [
          tensor.severity > 0 && report.history
            ? ["nan", "NaN or infinite", -1]
            : ["blank", "not checked", -1],
        ];
  if (tensor.positive != null) return parts;
  const rest =
    tensor.count == null || parts.some((part) => part[2] < 0)
      ? -1
      : parts.reduce((left, part) => left - part[2], tensor.count);
  return rest === 0 ? parts : [...parts, ["finite", "finite", rest]];
}

const classText = ([, label, count]) => (count < 0 ? label : `${grouped(count)} ${label}`);

function pill(tensor) {
  const parts = classesOf(tensor);
  const total = parts.reduce((sum, part) => sum + Math.abs(part[2]), 0);
  const text = parts.map(classText).join(", ") || "empty";
  const segments = parts.map(([style, , count]) => {
    const segment = el(`i.${style}`);
    segment.style.flexGrow = (100 * Math.abs(count)) / total;
    return segment;
  });
  return el("span.pill", { role: "img", title: text, "aria-label": text }, segments);
}

function bars(kind, heights, x, barWidth, height) {
  const steps = heights.map(
    (share) => `V${(height - (share && Math.max(share * height, 1))).toFixed(1)}h${barWidth.toFixed(2)}`,
  );
  return el(`path.${kind}`, { d: `M${x},${height}${steps.join("")}V${height}z` });
}

function sparkline(packed) {
  const histogram = unpackHistogram(packed);
  return (
    histogram &&
    el(
      "svg.spark",
      { viewBox: "0 0 80 20", role: "img", "aria-label": "histogram" },
      bars("bars", histogram.values, 0, 2, 20),
    )
  );
}

const CHART = { width: 380, height: 84 };
const svgText = (text, x, y, anchor) => el("text", text, { x, y, "text-anchor": anchor });

function chart(title, from, to, ...marks) {
  const { width, height } = CHART;
  const axis = [
    el("line", { x1: 0, x2: width, y1: height, y2: height }),
    svgText(from, 0, height + 15, "start"),
    svgText(to, width, height + 15, "end"),
  ];
  return el(
    "figure",
    el("figcaption", title),
    el("svg.chart", { viewBox: `0 0 ${width} ${height + 20}`, role: "img" }, marks, axis),
  );
}

function histogramCharts(tensor) {
  const [latest, earliest] = [tensor.histogram, tensor.earliest].map(unpackHistogram);
  if (!latest) return null;
  const { width, height } = CHART;
  const when = ({ step }) => (step == null ? "" : ` at step ${step}`);
  const both = earliest ? [earliest, latest] : [latest];
  const least = Math.min(...both.map((one) => one.leastPower));
  const most = Math.max(...both.map((one) => one.leastPower + one.powers.length));
  const xOf = (power) => ((power - least) / (most - least)) * width;
  const limits = [
    [-24, "float16 flushes"],
    [16, "float16 overflows"],
  ].filter(([power]) => power > least && power < most);
  return [
    chart(
      `Values${when(latest)}`,
      number(latest.min),
      number(latest.max),
      bars("bars", latest.values, 0, width / latest.values.length, height),
    ),
    chart(
      [
        "Magnitudes, log scale",
        earliest && [
          legendItem("earlier", `step ${earliest.step}`),
          legendItem("bars", `step ${latest.step}`),
        ],
      ],
      number(2 ** least, 2),
      number(2 ** Math.min(most, 1023), 2),
      both.map((one) =>
        bars(one === latest ? "bars" : "earlier", one.powers, xOf(one.leastPower), xOf(least + 1), height),
      ),
      limits.map(([power, text]) => [
        el("line.limit", { x1: xOf(power), x2: xOf(power), y1: 0, y2: height }),
        xOf(power) > width / 2
          ? svgText(text, xOf(power) - 4, 10, "end")
          : svgText(text, xOf(power) + 4, 10, "start"),
      ]),
    ),
  ];
}

function lossScaleSection() {
  const scales = report.history?.loss_scales.filter(([, scale]) => scale > 0) ?? [];
  if (scales.length === 0) return null;
  const powers = scales.map(([, scale]) => Math.log2(scale));
  const [low, high] = [Math.min(...powers), Math.max(...powers)];
  const last = Math.max(report.steps - 1, scales.at(-1)[0], 1);
  // The scale is recorded only at these steps, so no line joins them.
  const dots = scales.map(([step, , skipped], index) =>
    el(skipped ? "circle.skipped" : "circle.bars", {
      cx: 3 + (step / last) * (CHART.width - 6),
      cy: 4 + ((high - powers[index]) / (high - low || 1)) * (CHART.height - 12),
      r: 2.5,
    }),
  );
  const title = [
    `${number(2 ** low, 5)} to ${number(2 ** high, 5)}, log scale`,
    legendItem("infinite", "skipped step"),
  ];
  return section(
    "loss-scale",
    "Loss scale",
    `${counted(report.history.skipped_steps, "step")} skipped`,
    chart(title, "step 0", last, dots),
  );
}
