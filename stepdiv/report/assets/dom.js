// The scripts are joined into one module, in the order that page.py lists them.
// Text enters the page only as text nodes and attribute values, and never as markup.

const $ = (id) => document.getElementById(id);
const DATA = JSON.parse($("data").textContent);
const COMPARISON = DATA.comparison;
const KL = "compare/kl";

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const key in value) node.style.setProperty(key, value[key]);
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(node, ...children) {
  node.replaceChildren();
  return filled(node, {}, children);
}

/** Fills a select from [value, name] pairs. */
const offer = (select, pairs) =>
  refill(
    select,
    pairs.map(([value, name]) => el("option", { value }, name)),
  );

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function fixed(x, digits = 2) {
  if (x == null) return "–";
  const size = Math.abs(x);
  const text = size >= 1e6 ? x.toExponential(1) : x.toFixed(size >= 100 ? 0 : digits);
  return text.replace("-", Number(text) ? "−" : "");
}

/** With room for the tiny. One that is not finite comes as the text "NaN" or "Infinity". */
function klText(x) {
  if (typeof x === "string") return x.replace("Infinity", "∞");
  const size = Math.abs(x);
  return size && size < 0.001 ? x.toExponential(1) : fixed(x, size && size < 0.01 ? 4 : 3);
}

const finiteOnly = (values) => values.map((x) => (Number.isFinite(x) ? x : null));

function showTip(event, lines) {
  const tip = refill(
    $("tip"),
    lines.map((line) => el("div", {}, line)),
  );
  tip.hidden = false;
  const below = event.clientY + 18;
  const top = below + tip.offsetHeight > innerHeight ? event.clientY - tip.offsetHeight - 8 : below;
  tip.style.left = `${clamp(event.clientX + 12, 0, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${top}px`;
}

function hideTip() {
  $("tip").hidden = true;
}

/** A finger leaves as soon as it is lifted, and the tip is what it asked for. */
const hideTipUnlessTouched = ({ pointerType }) => pointerType === "touch" || hideTip();
