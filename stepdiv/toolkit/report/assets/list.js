// The list of traces and its controls. Only the rows in sight exist as elements.

const ROW = 46;
const MARKS = { right: "✓", wrong: "✗", unlabelled: "·" };
const HEADINGS = ["label", "problem", "answer", "steps", "confidence"];

const query = { label: "all", filters: [], sort: "confidence", descending: false };
let shown = [];
let chosen = null;

const labelOf = (i) => field("label", i) ?? "unlabelled";
const CONFIDENCE_RANGE = DATA.isProbability ? [0, 1] : rangeOf([FIELDS.get("confidence")], 0);

function nameOf(i) {
  const problem = field("problem", i);
  const name = problem == null ? `Trace ${i}` : `Problem ${problem}`;
  return field("sample", i) ? `${name}, sample ${field("sample", i)}` : name;
}

function meter(value, [low, high], digits) {
  const share = value == null ? 0 : clamp((value - low) / (high - low), 0, 1);
  return el(
    "span",
    { class: "meter", style: { "--share": `${100 * share}%` } },
    fixed(value, digits),
  );
}

function rowOf(i, place) {
  const sortedBy =
    !HEADINGS.includes(query.sort) && `${query.sort}: ${COLUMNS.get(query.sort)[i] ?? "–"}`;
  const remarks = [field("gate", i), field("flags", i), sortedBy].filter(Boolean);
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
      onclick: () => choose(i),
    },
    el(
      "span",
      { class: `mark ${labelOf(i)}`, role: "img", "aria-label": labelOf(i) },
      MARKS[labelOf(i)],
    ),
    el(
      "div",
      {},
      el("div", { dir: "auto" }, (questionOf(i) || DATA.texts[i]).slice(0, 200) || "(no text)"),
      el("small", {}, [nameOf(i), ...remarks].join(" · ").slice(0, 200)),
    ),
    el("span", { dir: "auto" }, (field("answer", i) ?? "–").toString().slice(0, 40)),
    el("span", {}, field("steps", i)),
    meter(field("confidence", i), CONFIDENCE_RANGE),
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

function choose(i) {
  chosen = i ?? null;
  const [list, top] = [$("list"), shown.indexOf(chosen) * ROW];
  list.scrollTop = clamp(list.scrollTop, top + ROW - list.clientHeight, top);
  list.setAttribute("aria-activedescendant", chosen == null ? "" : `trace-${chosen}`);
  drawRows();
  if ($("detail").dataset.trace !== `${chosen}`) openTrace(chosen);
}

function move(by) {
  choose(shown[clamp(shown.indexOf(chosen) + by, 0, shown.length - 1)]);
}

function sortBy(column) {
  ask({ sort: column, descending: column === query.sort && !query.descending });
}

function drawControls() {
  for (const button of $("labels").children)
    button.setAttribute("aria-pressed", button.value === query.label);
  const arrow = query.descending ? "↓" : "↑";
  for (const button of $("headings").children)
    button.dataset.arrow = button.value === query.sort ? arrow : "";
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

/** Changes the query, and opens the trace at `wanted` or else the first that is left. */
function ask(change = {}, wanted = null) {
  Object.assign(query, change);
  const [least, most] = [$("least").valueAsNumber, $("most").valueAsNumber];
  shown = matching({ ...query, text: $("search").value, least, most });
  $("rows").style.height = `${shown.length * ROW}px`;
  drawControls();
  choose(shown.includes(wanted) ? wanted : shown[0]);
}

function clearFilters(wanted) {
  for (const id of ["search", "least", "most"]) $(id).value = "";
  ask({ label: "all", filters: [] }, wanted);
}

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

function addFilter() {
  const filter = {
    column: $("column").value,
    relation: $("relation").value,
    value: $("value").value.trim(),
  };
  $("value").value = "";
  ask({ filters: [...query.filters, filter] });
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
      name === "label" ? "✓" : name,
    );
  refill($("headings"), HEADINGS.map(heading));
  for (const id of ["sort", "column"])
    offer(
      $(id),
      [...COLUMNS.keys()].map((name) => [name, name]),
    );
  offer(
    $("relation"),
    Object.keys(RELATIONS).map((name) => [name, name]),
  );
  if (META.has(DATA.splits[0].column)) $("column").value = DATA.splits[0].column;
  [$("least").placeholder, $("most").placeholder] = CONFIDENCE_RANGE.map((x) => fixed(x));
  for (const id of ["search", "least", "most"]) $(id).oninput = () => ask();
  $("sort").onchange = () => ask({ sort: $("sort").value, descending: false });
  $("reverse").onclick = () => sortBy(query.sort);
  $("column").onchange = suggestValues;
  $("add").onclick = addFilter;
  $("list").onscroll = drawRows;
  suggestValues();
}
