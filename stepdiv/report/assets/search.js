// What a search asks for, and where a text holds it.

/** Without letter case, and with the quotes, dashes and spaces that keyboards put in made plain. */
const folded = (value) =>
  String(value ?? "")
    .normalize("NFKC")
    .replace(/[“”„«»]/g, '"')
    .replace(/[‘’‚]/g, "'")
    .replace(/[‐-―−]/g, "-")
    .replace(/\s+/g, " ")
    .toLowerCase()
    .replaceAll("ς", "σ");

/** Its words, and its phrases in quotes. The last quote may be yet to come. */
const termsOf = (search) =>
  [...folded(search).matchAll(/"([^"]*)"?|\S+/g)]
    .map(([word, phrase]) => phrase ?? word)
    .filter((term) => term.trim());

const searchable = [];

function holdsAll(i, terms) {
  if (!terms.length) return true;
  searchable[i] ??= folded(
    [
      ...[DATA.texts[i], DATA.questions[i], DATA.chats[i]],
      ...[GROUP, "answer", "flags"].map((name) => field(name, i)),
      ...DATA.meta.map(([, cells]) => plainText(cells[i])),
    ].join("\0"),
  );
  return terms.every((term) => searchable[i].includes(term));
}

/** What is folded as one: a run of spaces, or a character with those that combine with it. */
const CLUSTER = /\s+|.[\p{M}\u1160-\u11ff\uff9e\uff9f]*/gsu;

/** Each [start, end) at which the text holds a term, in order. */
function spansOf(text, terms) {
  const [parts, starts, ends, known] = [[], [], [], new Map()];
  for (const { 0: cluster, index } of text.matchAll(CLUSTER)) {
    if (!known.has(cluster)) known.set(cluster, folded(cluster));
    parts.push(known.get(cluster));
    for (let n = parts.at(-1).length; n > 0; n--) {
      starts.push(index);
      ends.push(index + cluster.length);
    }
  }
  const [whole, spans] = [parts.join(""), []];
  for (const term of new Set(terms))
    for (let at = whole.indexOf(term); at >= 0; at = whole.indexOf(term, at + term.length))
      spans.push([starts[at], ends[at + term.length - 1]]);
  return spans.sort(([a], [b]) => a - b);
}
