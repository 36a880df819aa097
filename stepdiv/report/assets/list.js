// The list of traces. Only the rows in sight exist as elements.

const ROW = 46;
const HEADINGS = COMPARISON
  ? ["label", GROUP, JUDGED ? "answer" : "tokens", "same top", "KL"]
  : ["label", "problem", "answer", "steps", "confidence"];
const RANKED_RANGE = rankedRange();

function rankedRange() {
  if (COMPARISON) return rangeOf([finiteOnly(FIELDS.get("KL")), [0]], 0);
  return DATA.isProbability ? [0, 1] : rangeOf([FIELDS.get("confidence")], 0);
}

function meter(value, [low, high], text) {
  const share = value == null ? 0 : clamp((value - low) / (high - low), 0, 1) || 0;
  const kind = typeof value === "string" ? "meter wrong" : "meter";
  return el("span", { class: kind, style: { "--share": `${100 * share}%` } }, text);
}

/** Its label, and under that the reviewer's verdict. */
function marksOf(i) {
  const mark = (name, kind, title) =>
    el("span", { class: `${kind} ${name}`, role: "img", title }, MARKS[name]);
  const [label, verdict] = [labelOf(i), verdictOf(i)];
  return el(
    "span",
    { class: "marks" },
    (label !== "unlabelled" || !verdict) && mark(label, "mark", label),
    verdict && mark(verdict, "mark yours", `you marked it ${verdict}`),
  );
}

function rowOf(i, place) {
  const { sort } = state.query;
  const sortedBy = !HEADINGS.includes(sort) && `${sort}: ${cellText(sort, i) ?? "–"}`;
  // A narrow row loses the end of this line.
  const remarks = [field("gate", i), field("flags", i), nameOf(i), sortedBy].filter(Boolean);
  const text = (JUDGED && DATA.questions[i]) || DATA.texts[i] || "(no text)";
  const cell = (column) => (cellText(column, i) ?? "–").slice(0, 40);
  return el(
    "div",
    {
      id: `trace-${i}`,
      class: "row",
      role: "option",
      "aria-selected": i === state.chosen,
      "aria-posinset": place + 1,
      "aria-setsize": state.shown.length,
      style: { top: `${place * ROW}px`, height: `${ROW}px` },
      onclick: () => {
        readFromHere();
        visit(i);
      },
    },
    JUDGED && marksOf(i),
    el(
      "div",
      {},
      el("div", { dir: "auto" }, text.slice(0, 200)),
      el("small", {}, remarks.join(" · ").slice(0, 200)),
    ),
    el("span", { dir: "auto" }, cell(HEADINGS[2])),
    el("span", {}, cell(HEADINGS[3])),
    meter(field(RANKED_BY, i), RANKED_RANGE, cell(RANKED_BY)),
  );
}

function drawRows() {
  const [list, { shown, chosen }] = [$("list"), state];
  $("rows").style.height = `${shown.length * ROW}px`;
  $("rows").replaceChildren(); // or those beyond a shorter list would hold it open
  const first = Math.max(0, Math.floor(list.scrollTop / ROW) - 5);
  const some = shown.slice(first, first + Math.ceil(list.clientHeight / ROW) + 10);
  $("rows").append(...some.map((i, n) => rowOf(i, first + n)));
  list.setAttribute("aria-activedescendant", some.includes(chosen) ? `trace-${chosen}` : "");
}

function scrollListTo(top) {
  $("list").scrollTop = top;
  drawRows();
}

function showChosenRow() {
  const [{ scrollTop, clientHeight }, top] = [$("list"), state.shown.indexOf(state.chosen) * ROW];
  scrollListTo(top < 0 ? scrollTop : clamp(scrollTop, top + ROW - clientHeight, top));
}

function setUpList() {
  $("browser").classList.toggle("compared", Boolean(COMPARISON));
  $("browser").classList.toggle("texts", !JUDGED);
  const longest = DATA.confidenceTexts.reduce((most, x) => Math.max(most, x?.length ?? 0), 0);
  $("browser").style.setProperty("--digits", longest);
  $("list").onscroll = drawRows;
}
