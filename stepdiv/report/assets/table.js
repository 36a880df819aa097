// The traces as columns, and the search, filters and order that pick among them.

const SIZE = DATA.texts.length;
const FIELDS = new Map(DATA.fields);
const META = new Map(DATA.meta);
const COLUMNS = new Map([
  ...FIELDS,
  ...DATA.meta.map(([name, values]) => [FIELDS.has(name) ? `meta/${name}` : name, values]),
]);

/** Whether the traces are shown as answers. Those of a comparison may be any text. */
const JUDGED = FIELDS.has("confidence");
const GROUP = JUDGED ? "problem" : "id";
const RANKED_BY = COMPARISON ? "KL" : "confidence";

const field = (name, i) => FIELDS.get(name)?.[i];
const questionOf = (i) => String(META.get("question")?.[i] || DATA.prompts[i]);
const TO_REVIEW = new Set(DATA.toReview);

/** Without letter case, and with the quotes, dashes and spaces that keyboards put in made plain. */
const folded = (value) =>
  String(value ?? "")
    .normalize("NFKC")
    .replace(/[“”„«»]/g, '"')
    .replace(/[‘’‚]/g, "'")
    .replace(/[‐-―−]/g, "-")
    .toLowerCase();

/** Numbers in meta may be text, as they are in a CSV. */
const numberOf = (value) =>
  /^\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*$|^Infinity$/i.test(value) ? Number(value) : NaN;

const collator = new Intl.Collator("en", { numeric: true });

/** Numbers by size, then text with its digits read as numbers. */
function compare(a, b) {
  const [x, y] = [numberOf(a), numberOf(b)];
  if (Number.isNaN(x) !== Number.isNaN(y)) return Number.isNaN(x) ? 1 : -1;
  return Number.isNaN(x) ? collator.compare(a, b) : x - y || 0;
}

const same = (cell, value) =>
  folded(cell) === folded(value) || (typeof cell === "number" && cell === numberOf(value));
const comparable = (cell, value) =>
  cell != null && Number.isNaN(numberOf(cell)) === Number.isNaN(numberOf(value));

const RELATIONS = {
  is: same,
  "is not": (cell, value) => !same(cell, value),
  has: (cell, value) => folded(cell).includes(folded(value)),
  "≥": (cell, value) => comparable(cell, value) && compare(cell, value) >= 0,
  "≤": (cell, value) => comparable(cell, value) && compare(cell, value) <= 0,
};

const searched = [];

function searchable(i) {
  const cells = [field(GROUP, i), field("answer", i), field("flags", i)];
  const meta = DATA.meta.map(([, values]) => values[i]);
  return folded([DATA.texts[i], DATA.prompts[i], ...cells, ...meta].join("\n"));
}

/** The positions of the traces that a query keeps, in its order. Gaps come last either way. */
function matching({ text, label, filters, review, sort, descending, ...range }) {
  const [least, most] = [range.least, range.most].map(numberOf);
  const words = (folded(text).match(/"[^"]+"|\S+/g) ?? []).map((w) => w.replace(/^"(.+)"$/, "$1"));
  const bounded = !Number.isNaN(least) || !Number.isNaN(most);
  const within = (x) => !bounded || (x != null && !(x < least) && (Number.isNaN(most) || x <= most));
  const kept = [...Array(SIZE).keys()].filter(
    (i) =>
      (label === "all" || label === (field("label", i) ?? "unlabelled")) &&
      (!review || TO_REVIEW.has(i)) &&
      within(field(RANKED_BY, i)) &&
      filters.every((f) => RELATIONS[f.relation](COLUMNS.get(f.column)[i], f.value)) &&
      words.every((word) => (searched[i] ??= searchable(i)).includes(word)),
  );
  const [values, sign] = [COLUMNS.get(sort), descending ? -1 : 1];
  return kept.sort((i, j) => {
    const [a, b] = [values[i], values[j]];
    if (a == null || b == null) return (a == null) - (b == null);
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : compare(a, b));
  });
}
