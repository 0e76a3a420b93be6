// From magnitudes to colours. Both scales give `share(size, lane)` from 0 to 1, and `ticks` for the legend.

const SHADES = 64;

// The theme's colours, for a canvas.
function palette() {
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const stops = colour("ramp")
    .match(/#\w{6}/g)
    .map((hex) => hex.match(/\w\w/g).map((pair) => parseInt(pair, 16)));
  const shades = Array.from({ length: SHADES }, (_, shade) => {
    const at = (shade / SHADES) * (stops.length - 1);
    const [below, above] = stops.slice(Math.floor(at));
    return `rgb(${below.map((part, index) => Math.round(part + (above[index] - part) * (at % 1)))})`;
  });
  return { colour, shade: (share) => shades[clamp(Math.floor(share * SHADES), 0, SHADES - 1)] };
}

function rampOf(scale) {
  const ticks = scale.ticks.map(({ share, text }) => {
    const tick = el("span", text);
    tick.style.left = `${100 * share}%`;
    return tick;
  });
  return el("div.ramp", ticks);
}

// Logarithmic near the usual magnitude and ever flatter beyond it, so that an overflow at 1e38 leaves colours
// for the first tenfold rise.
function bentScale(low, usual, high, label) {
  const bent = (power) => Math.asinh((power - usual) / 2);
  const shareOf = (power) => clamp((bent(power) - bent(low)) / (bent(high) - bent(low)), 0, 1);
  const ticks = [];
  for (let power = Math.ceil(low); power <= high; power++) {
    if (ticks.length === 0 || shareOf(power) - ticks.at(-1).share > 0.19)
      ticks.push({ share: shareOf(power), text: label(number(10 ** power)) });
  }
  return { shareOf, ticks };
}

function magnitudeScale(lanes) {
  const sizes = [];
  for (const lane of lanes) for (const size of lane.sizes) if (size > 0 && size < Infinity) sizes.push(size);
  const sorted = Float64Array.from(sizes.length > 0 ? sizes : [1]).sort();
  const power = (quantile) => Math.log10(sorted[Math.floor(quantile * (sorted.length - 1))]);
  const low = power(0.02) - 0.1;
  const { shareOf, ticks } = bentScale(low, power(0.25), Math.max(power(1), low + 2), String);
  return { share: (size) => shareOf(Math.log10(size)), ticks };
}

// The median of the first quarter of a lane's magnitudes.
function baselineOf(lane) {
  const sizes = lane.sizes.filter((size) => size > 0);
  const early = sizes.slice(0, Math.ceil(sizes.length / 4)).sort();
  return early[(early.length - 1) >> 1] ?? 1;
}

function growthScale(lanes) {
  let high = 2;
  for (const lane of lanes)
    high = Math.max(high, Math.log10(Math.max(...lane.sizes, 0)) - Math.log10(lane.baseline));
  const { shareOf, ticks } = bentScale(-0.3, 0, high, (text) => `${text}×`);
  return { share: (size, lane) => shareOf(Math.log10(size) - Math.log10(lane.baseline)), ticks };
}
