// The search field, the filters and the order above the list.

const INPUTS = { text: "search", least: "least", most: "most" };
const NOT_A_NUMBER = "Write a number, such as 1500 or 1.5. A comma, as in 1,500, could mean either.";

const startsHigh = (column) => column === FIRST_QUERY.sort && FIRST_QUERY.descending;

function sortBy(column) {
  const { sort, descending } = state.query;
  ask({ sort: column, descending: column === sort ? !descending : startsHigh(column) });
}

function countInWords() {
  const { shown, chosen } = state;
  const [right, wrong] = ["right", "wrong"].map(
    (name) => shown.filter((i) => labelOf(i) === name).length,
  );
  return [
    `${shown.length.toLocaleString("en")} of ${counted(SIZE, "trace")}`,
    right + wrong && `: ${right.toLocaleString("en")} right, ${wrong.toLocaleString("en")} wrong`,
    chosen != null && !shown.includes(chosen) && "; the open one is not among them",
  ].filter(Boolean);
}

function drawControls() {
  const { query } = state;
  for (const button of $("labels").children)
    button.setAttribute("aria-pressed", button.value === query.label);
  const arrow = query.descending ? "↓" : "↑";
  for (const button of $("headings").children)
    button.dataset.arrow = button.value === query.sort ? arrow : "";
  for (const [name, id] of Object.entries(INPUTS))
    if ($(id).value !== query[name]) $(id).value = query[name];
  for (const name of ["least", "most"]) {
    const isUnread = query[name] !== "" && Number.isNaN(typedNumber(query[name]));
    $(name).setAttribute("aria-invalid", isUnread);
    $(name).title = isUnread ? NOT_A_NUMBER : "";
  }
  $("review").setAttribute("aria-pressed", query.review);
  $("clear").disabled = Object.keys(NO_FILTERS).every(
    (name) => `${query[name]}` === `${NO_FILTERS[name]}`,
  );
  $("sort").value = query.sort;
  $("reverse").textContent = arrow;
  const chip = (filter) => {
    const onclick = () => ask({ filters: query.filters.filter((other) => other !== filter) });
    const text = `${filter.column} ${filter.relation} ${filter.value || "empty"} ×`;
    return el("button", { class: "chip", title: "Remove this filter", onclick }, text);
  };
  refill($("chips"), query.filters.map(chip));
  refill($("count"), countInWords());
}

function suggestValues() {
  const column = $("column").value;
  const texts = column === VERDICT ? ["right", "wrong"] : POSITIONS.map((i) => cellText(column, i));
  const values = [...new Set(texts)].filter((x) => x != null && x.length < 80).slice(0, 200);
  offer(
    $("values"),
    values.sort(compare).map((value) => [value, ""]),
  );
}

/** A broken KL is a number too. */
function holdsNumbers(column) {
  const texts = POSITIONS.map((i) => cellText(column, i)).filter((x) => x != null && x !== "NaN");
  return texts.length > 0 && texts.every((text) => !Number.isNaN(numberOf(text)));
}

/** The second click of a double click would add a filter for an empty value. */
function addFilter(event) {
  if (event?.detail > 1) return;
  const filter = {
    column: $("column").value,
    relation: $("relation").value,
    value: $("value").value.trim(),
  };
  const mayBeGap = filter.relation.startsWith("is") && ["", "NaN"].includes(filter.value);
  const isText = filter.relation === "has" || mayBeGap;
  if (!isText && holdsNumbers(filter.column)) {
    const isUnread = Number.isNaN(typedNumber(filter.value));
    $("value").setCustomValidity(isUnread ? NOT_A_NUMBER : "");
    if (!$("value").reportValidity()) return;
    filter.value = withoutCommas(filter.value);
  }
  $("value").value = "";
  const differs = (other) => JSON.stringify(other) !== JSON.stringify(filter);
  ask({ filters: [...state.query.filters.filter(differs), filter] });
}

function setUpControls() {
  const labels = Object.keys(MARKS).filter((name) => POSITIONS.some((i) => labelOf(i) === name));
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
    COMPARISON ? fine(x) : fixed(x),
  );
  for (const [name, input] of Object.entries(INPUTS))
    $(input).oninput = () => ask({ [name]: $(input).value }, input);
  const [words, title] = FIELDS.has("gate")
    ? ["rejected, to review", "Those that the gate rejects"]
    : ["to review", "The least confident 5%"];
  $("review").textContent = `${words} (${DATA.toReview.length.toLocaleString("en")})`;
  $("review").title = title;
  $("review").onclick = () => ask({ review: !state.query.review });
  $("clear").onclick = clearFilters;
  $("sort").onchange = () =>
    ask({ sort: $("sort").value, descending: startsHigh($("sort").value) });
  $("reverse").onclick = () => sortBy(state.query.sort);
  $("column").onchange = suggestValues;
  $("value").oninput = () => $("value").setCustomValidity("");
  $("add").onclick = addFilter;
  suggestValues();
}
