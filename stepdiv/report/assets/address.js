// The address holds the open trace and the query, as in #12?text=bus, so that Back and links work.

const BLANK_QUERY = { text: "", least: "", most: "", label: "all", filters: [], review: false };
const FIRST_QUERY = { ...BLANK_QUERY, sort: RANKED_BY, descending: Boolean(COMPARISON) };

let typingIn = null;

function addressOf(position) {
  const changed = Object.entries(query)
    .filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(FIRST_QUERY[name]))
    .map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]);
  return `#${position ?? ""}${changed.length ? `?${new URLSearchParams(changed)}` : ""}`;
}

/** All that is typed into one field in a row is one entry of the history. */
function remember(input = null) {
  const address = addressOf(chosen);
  if (address === (location.hash || "#")) return;
  history[input && input === typingIn ? "replaceState" : "pushState"](null, "", address);
  typingIn = input;
}

function queryIn(text) {
  const given = new URLSearchParams(text);
  const found = { ...FIRST_QUERY };
  for (const name of ["text", "least", "most", "label"])
    found[name] = given.get(name) ?? found[name];
  for (const name of ["review", "descending"])
    if (given.has(name)) found[name] = given.get(name) === "true";
  if (COLUMNS.has(given.get("sort"))) found.sort = given.get("sort");
  try {
    found.filters = JSON.parse(given.get("filters") ?? "[]").filter(
      ({ column, relation }) => COLUMNS.has(column) && Object.hasOwn(RELATIONS, relation),
    );
  } catch {
    found.filters = []; // an address that was cut short
  }
  return found;
}

function followAddress() {
  const [, name, text] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  const position = /^\d+$/.test(name) && +name < SIZE ? +name : null;
  typingIn = null;
  applyQuery(queryIn(text));
  if (name && position == null) return choose(null, name);
  if (position != null && !shown.includes(position)) applyQuery(BLANK_QUERY);
  choose(position ?? shown[0]);
  if (name) showTraces();
}
