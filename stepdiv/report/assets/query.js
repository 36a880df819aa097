// The filters and the order that pick among the traces.

const TO_REVIEW = new Set(DATA.toReview);
const collator = new Intl.Collator("en", { numeric: true });

/** Numbers by size, then text with its digits read as numbers. */
function compare(a, b) {
  const [x, y] = [numberOf(a), numberOf(b)];
  if (Number.isNaN(x) !== Number.isNaN(y)) return Number.isNaN(x) ? 1 : -1;
  return Number.isNaN(x) ? collator.compare(a, b) : x - y || 0;
}

/** As text, "007" is not "7". */
const same = (text, value, isNumber) =>
  folded(text) === folded(value) || (isNumber && numberOf(text) === numberOf(value));
const comparable = (text, value) =>
  text != null && Number.isNaN(numberOf(text)) === Number.isNaN(numberOf(value));

const RELATIONS = {
  is: same,
  "is not": (...given) => !same(...given),
  has: (text, value) => folded(text).includes(folded(value)),
  "≥": (text, value) => comparable(text, value) && compare(text, value) >= 0,
  "≤": (text, value) => comparable(text, value) && compare(text, value) <= 0,
};

const passes = (i, { column, relation, value }) =>
  RELATIONS[relation](cellText(column, i), value, typeof COLUMNS.get(column)(i) === "number");

/** A KL of NaN counts as higher than all others. */
function isWithin(i, least, most) {
  if (Number.isNaN(least) && Number.isNaN(most)) return true;
  const text = cellText(RANKED_BY, i);
  const x = numberOf(text);
  return text != null && !(x < least) && (Number.isNaN(most) || x <= most);
}

/** Every position, with the gaps last in either direction. */
function ordered({ sort, descending }) {
  const [cells, sign] = [POSITIONS.map(COLUMNS.get(sort)), descending ? -1 : 1];
  return [...POSITIONS].sort((i, j) => {
    const [a, b] = [cells[i], cells[j]];
    return a == null || b == null ? (a == null) - (b == null) : sign * compare(a, b);
  });
}

function kept(positions, { text, label, filters, review, least, most }) {
  const [terms, bounds] = [termsOf(text), [least, most].map(typedNumber)];
  return positions.filter(
    (i) =>
      (label === "all" || label === labelOf(i)) &&
      (!review || TO_REVIEW.has(i)) &&
      isWithin(i, ...bounds) &&
      filters.every((filter) => passes(i, filter)) &&
      holdsAll(i, terms),
  );
}
