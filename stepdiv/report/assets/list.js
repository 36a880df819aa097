// The list of traces and its controls. Only the rows in sight exist as elements.

const ROW = 46;
const MARKS = { right: "✓", wrong: "✗", unlabelled: "·" };
const HEADINGS = COMPARISON
  ? ["label", GROUP, JUDGED ? "answer" : "tokens", "same top", "KL"]
  : ["label", "problem", "answer", "steps", "confidence"];

const INPUTS = { text: "search", least: "least", most: "most" };

const query = {};
let shown = [];
let chosen = null;

const labelOf = (i) => field("label", i) ?? "unlabelled";
const SAMPLED = FIELDS.get("sample")?.some(Boolean);
const RANKED_RANGE = rankedRange();

function rankedRange() {
  if (COMPARISON) return rangeOf([finiteOnly(FIELDS.get("KL")), [0]], 0);
  return DATA.isProbability ? [0, 1] : rangeOf([FIELDS.get("confidence")], 0);
}

function nameOf(i) {
  const problem = field(GROUP, i);
  let name = problem == null ? `Trace ${i}` : `Problem ${problem}`;
  // `stepdiv compare` names a trace by its position.
  if (COMPARISON && problem != null) name = `Trace ${i}, ${GROUP} ${problem}`;
  return SAMPLED ? `${name}, sample ${field("sample", i)}` : name;
}

function meter(value, [low, high], text = fixed(value)) {
  const share = value == null ? 0 : clamp((value - low) / (high - low), 0, 1) || 0;
  const kind = typeof value === "string" ? "meter wrong" : "meter";
  return el("span", { class: kind, style: { "--share": `${100 * share}%` } }, text);
}

const percent = (share) => (share == null ? "–" : `${fixed(100 * share, 0)}%`);

function rowOf(i, place) {
  const sortedBy =
    !HEADINGS.includes(query.sort) && `${query.sort}: ${COLUMNS.get(query.sort)[i] ?? "–"}`;
  const remarks = [field("gate", i), field("flags", i), sortedBy].filter(Boolean);
  const mark = verdicts[i] ?? labelOf(i);
  const ranked = field(RANKED_BY, i);
  const title = verdicts[i] ? `you marked it ${mark}` : mark;
  return el(
    "div",
    {
      id: `trace-${i}`,
      class: "row",
      role: "option",
      "aria-selected": i === chosen,
      "aria-posinset": place + 1,
      "aria-setsize": shown.length,
      style: { top: `${place * ROW}px`, height: `${ROW}px` },
      onclick: () => visit(i),
    },
    JUDGED &&
      el(
        "span",
        { class: `mark ${mark}${verdicts[i] ? " yours" : ""}`, role: "img", title },
        MARKS[mark],
      ),
    el(
      "div",
      {},
      el("div", { dir: "auto" }, ((JUDGED && questionOf(i)) || DATA.texts[i]).slice(0, 200) || "(no text)"),
      el("small", {}, [nameOf(i), ...remarks].join(" · ").slice(0, 200)),
    ),
    el("span", { dir: "auto" }, (field(HEADINGS[2], i) ?? "–").toString().slice(0, 40)),
    el("span", {}, COMPARISON ? percent(field("same top", i)) : field("steps", i)),
    meter(ranked, RANKED_RANGE, COMPARISON ? klText(ranked) : fixed(ranked)),
  );
}

function drawRows() {
  const first = Math.max(0, Math.floor($("list").scrollTop / ROW) - 5);
  const some = shown.slice(first, first + Math.ceil($("list").clientHeight / ROW) + 10);
  refill(
    $("rows"),
    some.map((i, n) => rowOf(i, first + n)),
  );
}

/** `missing` is what an address asked for in vain. Await it to have the trace on the page. */
function choose(i, missing = null) {
  hideTip();
  chosen = i ?? null;
  const [list, top] = [$("list"), shown.indexOf(chosen) * ROW];
  list.scrollTop = clamp(list.scrollTop, top + ROW - list.clientHeight, top);
  list.setAttribute("aria-activedescendant", chosen == null ? "" : `trace-${chosen}`);
  drawRows();
  if (chosen == null || $("detail").dataset.trace !== `${chosen}`) return openTrace(chosen, missing);
}

function visit(i) {
  if (!shown.includes(i) && i != null) applyQuery(BLANK_QUERY);
  const opening = choose(i);
  remember();
  return opening;
}

const showTraces = () =>
  (matchMedia("(max-width: 1000px)").matches ? $("detail") : $("panes")).scrollIntoView();

function move(by) {
  visit(shown[clamp(shown.indexOf(chosen) + by, 0, shown.length - 1)]);
}

const startsHigh = (column) => column === FIRST_QUERY.sort && FIRST_QUERY.descending;

function sortBy(column) {
  ask({ sort: column, descending: column === query.sort ? !query.descending : startsHigh(column) });
}

function drawControls() {
  for (const button of $("labels").children)
    button.setAttribute("aria-pressed", button.value === query.label);
  const arrow = query.descending ? "↓" : "↑";
  for (const button of $("headings").children)
    button.dataset.arrow = button.value === query.sort ? arrow : "";
  for (const [name, id] of Object.entries(INPUTS))
    if ($(id).value !== query[name]) $(id).value = query[name];
  $("review").setAttribute("aria-pressed", query.review);
  $("clear").disabled = Object.keys(BLANK_QUERY).every(
    (name) => `${query[name]}` === `${BLANK_QUERY[name]}`,
  );
  $("sort").value = query.sort;
  $("reverse").textContent = arrow;
  const chip = (filter) => {
    const onclick = () => ask({ filters: query.filters.filter((other) => other !== filter) });
    const text = `${filter.column} ${filter.relation} ${filter.value || "empty"} ×`;
    return el("button", { class: "chip", title: "Remove this filter", onclick }, text);
  };
  refill($("chips"), query.filters.map(chip));
  const [right, wrong] = ["right", "wrong"].map(
    (name) => shown.filter((i) => labelOf(i) === name).length,
  );
  const labelled =
    right + wrong
      ? `: ${right.toLocaleString("en")} right, ${wrong.toLocaleString("en")} wrong`
      : "";
  $("count").textContent =
    `${shown.length.toLocaleString("en")} of ${counted(SIZE, "trace")}${labelled}`;
}

function applyQuery(change) {
  shown = matching(Object.assign(query, change));
  $("rows").style.height = `${shown.length * ROW}px`;
  drawControls();
}

/** Changes the query, and opens the trace at `wanted` or else the first that is left. */
function ask(change, { wanted = null, input = null } = {}) {
  applyQuery(change);
  choose(shown.includes(wanted) ? wanted : shown[0]);
  remember(input);
}

const clearFilters = () => ask(BLANK_QUERY, { wanted: chosen });

function suggestValues() {
  const values = [...new Set(COLUMNS.get($("column").value))].filter(
    (x) => x != null && `${x}`.length < 80,
  );
  offer(
    $("values"),
    values
      .slice(0, 200)
      .sort(compare)
      .map((value) => [value, ""]),
  );
}

/** The second click of a double click would add a filter for an empty value. */
function addFilter(event) {
  if (event?.detail > 1) return;
  const filter = {
    column: $("column").value,
    relation: $("relation").value,
    value: $("value").value.trim(),
  };
  $("value").value = "";
  const others = query.filters.filter((other) => JSON.stringify(other) !== JSON.stringify(filter));
  ask({ filters: [...others, filter] });
}

function setUpList() {
  const labels = Object.keys(MARKS).filter((name) =>
    DATA.texts.some((_, i) => labelOf(i) === name),
  );
  const button = (name) => el("button", { value: name, onclick: () => ask({ label: name }) }, name);
  refill($("labels"), ["all", ...labels].map(button));
  const heading = (name) =>
    el(
      "button",
      { value: name, "aria-label": `Sort by ${name}`, onclick: () => sortBy(name) },
      { label: "✓", id: "text" }[name] ?? name,
    );
  refill($("headings"), HEADINGS.filter((name) => FIELDS.has(name)).map(heading));
  $("labels").hidden = $("review").hidden = !JUDGED;
  $("browser").classList.toggle("compared", Boolean(COMPARISON));
  $("browser").classList.toggle("texts", !JUDGED);
  for (const id of ["sort", "column"])
    offer(
      $(id),
      [...COLUMNS.keys()].map((name) => [name, name]),
    );
  offer(
    $("relation"),
    Object.keys(RELATIONS).map((name) => [name, name]),
  );
  if (META.has(DATA.splits[0]?.column)) $("column").value = DATA.splits[0].column;
  [$("least").placeholder, $("most").placeholder] = RANKED_RANGE.map((x) =>
    COMPARISON ? klText(x) : fixed(x),
  );
  for (const [name, input] of Object.entries(INPUTS))
    $(input).oninput = () => ask({ [name]: $(input).value }, { input });
  $("review").textContent = `to review (${DATA.toReview.length.toLocaleString("en")})`;
  $("review").onclick = () => ask({ review: !query.review });
  $("clear").onclick = clearFilters;
  $("download").onclick = downloadVerdicts;
  $("sort").onchange = () => ask({ sort: $("sort").value, descending: startsHigh($("sort").value) });
  $("reverse").onclick = () => sortBy(query.sort);
  $("column").onchange = suggestValues;
  $("add").onclick = addFilter;
  $("list").onscroll = drawRows;
  suggestValues();
}
