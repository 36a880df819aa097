// What page.py put into the file: the traces as columns, and each one's detail.

const DATA = JSON.parse($("data").textContent);
const COMPARISON = DATA.comparison;
const SIZE = DATA.texts.length;
const POSITIONS = [...DATA.texts.keys()];
const FIELDS = new Map(DATA.fields);
const META = new Map(DATA.meta);

/** Whether the traces are shown as answers. Those of a comparison may be any text. */
const JUDGED = FIELDS.has("confidence");
const GROUP = JUDGED ? "problem" : "id";
const RANKED_BY = COMPARISON ? "KL" : "confidence";
const KL = "compare/kl";
const VERDICT = "your verdict";
const MARKS = { right: "✓", wrong: "✗", unlabelled: "·" };
const SAMPLED = FIELDS.get("sample")?.some(Boolean);

const field = (name, i) => FIELDS.get(name)?.[i];
const labelOf = (i) => field("label", i) ?? "unlabelled";

/** What can be sorted and filtered by. Each gives the cell of the trace at a position. */
const COLUMNS = new Map(DATA.fields.map(([name, cells]) => [name, (i) => cells[i]]));
if (JUDGED) COLUMNS.set(VERDICT, (i) => verdictOf(i));
if (DATA.questions.some(Boolean)) COLUMNS.set("question", (i) => DATA.questions[i] || null);
for (const [name, cells] of META)
  COLUMNS.set(COLUMNS.has(name) ? `meta/${name}` : name, (i) => cells[i]);

const plainText = (cell) => (typeof cell === "number" ? inFull(cell) : cell);

/** A cell as the page shows it everywhere, which is also what a filter compares. Null for a gap. */
function cellText(column, i) {
  const cell = COLUMNS.get(column)(i);
  if (!FIELDS.has(column)) return plainText(cell);
  if (column === "label") return labelOf(i);
  if (cell == null) return null;
  if (column === "confidence") return DATA.confidenceTexts[i];
  return ({ KL: fine, "same top": percent }[column] ?? plainText)(cell);
}

function nameOf(i) {
  const problem = field(GROUP, i);
  let name = problem == null ? `Trace ${i}` : `Problem ${problem}`;
  // `stepdiv compare` names a trace by its position.
  if (COMPARISON && problem != null) name = `Trace ${i}, ${GROUP} ${problem}`;
  return SAMPLED ? `${name}, sample ${field("sample", i)}` : name;
}

const BLOCKS = all("script.block");
let unpacked = { number: null };

function detailOf(i) {
  const number = Math.floor(i / DATA.block);
  if (unpacked.number !== number) {
    const bytes = Uint8Array.from(atob(BLOCKS[number].textContent), (c) => c.charCodeAt(0));
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
    unpacked = { number, details: new Response(stream).json() };
  }
  return unpacked.details.then((details) => details[i % DATA.block]);
}
