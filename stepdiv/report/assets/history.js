// The browser's history, so that Back, a reload and a link all work.
//
// The address holds the open trace and the query, as in #12?text=bus. Its entry holds the reader's
// place, the view, and any verdicts that storage would not take.

let address = location.hash;
let typingIn = null;
let saving = null;

function addressNow() {
  const changed = Object.entries(state.query)
    .filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(FIRST_QUERY[name]))
    .map(([name, value]) => [name, typeof value === "string" ? value : JSON.stringify(value)]);
  return `#${state.chosen ?? ""}${changed.length ? `?${new URLSearchParams(changed)}` : ""}`;
}

/** The file may have been written anew, as another report, since the entry was made. */
const currentEntry = () => (history.state?.report === DATA.report ? history.state : {});

function writeEntry(method, place) {
  const { chosen, view, unsaved } = state;
  const entry = { report: DATA.report, trace: DATA.ids[chosen], view, unsaved, ...place };
  try {
    history[method](entry, "", address || null);
  } catch {
    saveEntrySoon(); // browsers limit how often this may be done, and a held key gets there
  }
}

function saveEntry() {
  clearTimeout(saving);
  const { place, listAt } = currentEntry();
  const now = openedNow() && { place: placeNow(), listAt: $("list").scrollTop };
  writeEntry("replaceState", now || { place, listAt });
}

function saveEntrySoon() {
  clearTimeout(saving);
  saving = setTimeout(saveEntry, 100);
}

/** All that is typed into one field in a row is one entry. */
function addEntry(input = null) {
  if (addressNow() === (address || "#")) return;
  address = addressNow();
  writeEntry(input && input === typingIn ? "replaceState" : "pushState", {});
  typingIn = input;
}

function queryIn(text) {
  const given = new URLSearchParams(text);
  const query = { ...FIRST_QUERY };
  for (const name of ["text", "least", "most", "label"])
    query[name] = given.get(name) ?? query[name];
  for (const name of ["review", "descending"])
    if (given.has(name)) query[name] = given.get(name) === "true";
  if (COLUMNS.has(given.get("sort"))) query.sort = given.get("sort");
  try {
    query.filters = JSON.parse(given.get("filters") ?? "[]").filter(
      ({ column, relation }) => COLUMNS.has(column) && Object.hasOwn(RELATIONS, relation),
    );
  } catch {
    query.filters = []; // an address that was cut short
  }
  return query;
}

async function followAddress() {
  clearTimeout(saving);
  [address, typingIn] = [location.hash, null];
  const [, name, text] = /^#?([^?]*)\??(.*)$/s.exec(address);
  const { trace, place, listAt } = currentEntry();
  applyQuery(queryIn(text));
  const named = /^\d+$/.test(name) && +name < SIZE ? +name : null;
  const position = name ? named : state.shown[0];
  if (name && named == null) return choose(null, name).then(showTraces);
  await choose(position);
  if (!openedNow() || state.chosen !== position) return;
  findHits();
  if (place && trace === DATA.ids[position]) {
    scrollListTo(listAt);
    returnTo(place);
  } else if (name) {
    showChosenRow();
    showTraces();
    moveHit(0);
  }
  saveEntry();
}

/** Takes up what a reload would have lost. */
function setUpHistory() {
  const { view, unsaved } = currentEntry();
  Object.assign(state.view, view);
  state.unsaved = unsaved ?? state.unsaved;
  history.scrollRestoration = "manual";
  addEventListener("popstate", followAddress);
  for (const name of ["scroll", "click", "keydown", "change"])
    addEventListener(name, saveEntrySoon, true);
}
