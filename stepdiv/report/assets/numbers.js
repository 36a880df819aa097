// Numbers as the page writes them, and reads them back.

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const finiteOnly = (values) => values.map((x) => (Number.isFinite(x) ? x : null));

function fixed(x, digits = 2) {
  if (x == null) return "–";
  const size = Math.abs(x);
  const text = size >= 1e6 ? x.toExponential(1) : x.toFixed(size >= 100 ? 0 : digits);
  return text.replace("-", Number(text) ? "−" : "");
}

/** With two digits of even a tiny number. One that is not finite comes as "NaN" or "Infinity". */
function fine(x, digits = 3) {
  if (typeof x === "string") return x.replace("Infinity", "∞");
  if (!x) return fixed(x, digits);
  const decimals = 1 - Math.floor(Math.log10(Math.abs(x)));
  return decimals > 4 ? x.toExponential(1) : fixed(x, Math.max(digits, decimals));
}

const percent = (share) => (share == null ? "–" : `${fixed(100 * share, 0)}%`);

/** All its digits, but not the noise of a float32 or of a sum such as 0.1 + 0.2. */
function inFull(x) {
  if (Number.isInteger(x)) return String(x);
  const wasFloat32 = Math.fround(x) === x && String(x).length > 15;
  return String(+x.toPrecision(wasFloat32 ? 7 : 15));
}

/** The number that a cell or a typed text spells, as "−1", "93%" and "∞" do. Else NaN. */
function numberOf(value) {
  if (typeof value === "number") return value;
  const text = String(value)
    .trim()
    .replace(/[‐-―−]/g, "-")
    .replace("∞", "Infinity");
  if (/^[+-]?(\d+\.?\d*|\.\d+) ?%$/.test(text)) return Number(text.replace(/ ?%/, "e-2"));
  return /^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|Infinity)$/.test(text) ? Number(text) : NaN;
}

/** Commas may part thousands or stand for the point. "1,000" could be either, so it stays as it is. */
function withoutCommas(typed) {
  const text = typed.trim();
  if (!/^\D?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/.test(text)) return text.replace(",", ".");
  return /^[^,]*,\d{3}$/.test(text) ? text : text.replaceAll(",", "");
}

const typedNumber = (typed) => numberOf(withoutCommas(typed));
