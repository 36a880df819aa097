// The scripts are joined into one module, in the order that page.py lists them.
// Text enters the page only as text nodes and attribute values, and never as markup.

const $ = (id) => document.getElementById(id);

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

const all = (selector) => [...document.querySelectorAll(selector)];
const boxOf = (nodeOrRange) => nodeOrRange.getBoundingClientRect();
