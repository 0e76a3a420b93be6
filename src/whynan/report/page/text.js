// Elements and wording. Text only ever enters the page as text nodes.

const CONTROLS = /[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const escapeControls = (text) =>
  String(text).replace(CONTROLS, (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`);

// `kind` is "tag.class.class". A child may be text, an element, a list, or an object of attributes.
function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const isSvg = ["svg", "g", "path", "circle", "line", "text", "tspan"].includes(tag);
  const node = document.createElementNS(`http://www.w3.org/${isSvg ? "2000/svg" : "1999/xhtml"}`, tag);
  node.classList.add(...classes);
  for (const child of children.flat(3)) {
    if (child == null || child === false || child === "") continue;
    if (child instanceof Node) node.append(child);
    else if (typeof child !== "object") node.append(escapeControls(child));
    else {
      for (const [name, value] of Object.entries(child)) {
        if (typeof value === "function") node.addEventListener(name, value);
        else node.setAttribute(name, escapeControls(value));
      }
    }
  }
  return node;
}

const fill = (node, ...children) => node.replaceChildren(...el("div", ...children).childNodes);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const NON_FINITE = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const numeric = (value) => (typeof value === "string" ? NON_FINITE[value] : value);

function number(value, digits = 3) {
  value = numeric(value);
  if (value == null) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+inf" : "-inf";
  const size = Math.abs(value);
  if (size === 0 || (size >= 1e-3 && size < 1e5)) return String(Number(value.toPrecision(digits)));
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

const grouped = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
function place({ file, line }) {
  if (/^<cell \d+>$/.test(file)) return `${file.slice(1, -1)}, line ${line}`;
  return line ? `${baseName(file)}:${line}` : baseName(file);
}
const span = (first, last) => (first === last ? `${first}` : `${first}–${last}`);

function rankList(ranks) {
  const runs = [];
  for (const rank of ranks) {
    if (runs.at(-1)?.[1] === rank - 1) runs.at(-1)[1] = rank;
    else runs.push([rank, rank]);
  }
  return `${ranks.length === 1 ? "rank" : "ranks"} ${runs.map((run) => span(...run)).join(", ")}`;
}

const whatRan = ({ op, phase }) =>
  phase === "backward" && !["input", "load"].includes(op) ? `backward of ${op}` : op;

const section = (id, title, note, ...body) =>
  el("section.card", { id }, el("header", el("h2", title), note && el("p.note", note)), body);

const legendItem = (kind, text) => el("span.key", el(`i.${kind}`), text);

// Buttons of which one is pressed, at first the first. `choices` maps labels to values.
function switcher(label, choices, choose) {
  const buttons = Object.entries(choices).map(([text, value], index) =>
    el("button", text, {
      "aria-pressed": index === 0,
      click: ({ target }) => {
        for (const button of buttons) button.setAttribute("aria-pressed", button === target);
        choose(value);
      },
    }),
  );
  return el("div.switcher", { role: "group", "aria-label": label }, buttons);
}

// A test for texts that hold every word of a query.
function matcher(query) {
  const words = query.toLowerCase().split(/\s+/);
  return (text) => words.every((word) => text.includes(word));
}
