// What changes the query, the open trace or the view, and then brings the page up to date.

const readFromHere = () => (state.reading = { order: state.order, marked: new Set() });

/** With no change, it only follows the verdicts. */
function applyQuery(change = null) {
  state.query = { ...state.query, ...change };
  state.order = ordered(state.query);
  state.shown = kept(state.order, state.query);
  if (change) readFromHere();
  drawControls();
  drawRows();
}

/** Await it to have the trace on the page. `missing` is what an address asked for in vain. */
async function choose(i = null, missing = null) {
  hideTip();
  state.chosen = i;
  drawControls();
  drawRows();
  if (openedNow()) return;
  const detail = i == null ? null : await detailOf(i);
  if (i !== state.chosen || openedNow()) return; // another was chosen in the meantime
  const wasBelowTitle = NARROW.matches && boxOf($("detail")).top < 0;
  const windowAt = scrollY;
  hideTip();
  if (detail) drawTrace(i, detail);
  else drawNoTrace(missing);
  $("detail").scrollTop = 0;
  $("detail").dataset.trace = i;
  if (wasBelowTitle) showTraces();
  else scrollTo(0, windowAt);
}

/** Opens a trace at its title, or at the search's first hit. The query stays as it is. */
async function visit(i) {
  saveEntry();
  const isNew = i !== state.chosen;
  const opening = choose(i);
  addEntry();
  showChosenRow();
  await opening;
  if (i !== state.chosen) return;
  if (isNew || !NARROW.matches || boxOf($("detail")).top > 0) showTraces();
  if (isNew) moveHit(0);
}

/** Among those that the query keeps, from where the open trace stands in their order. */
function move(by) {
  if (Math.abs(by) > 1) readFromHere();
  const [{ order, marked }, { chosen }, listed] = [state.reading, state, new Set(state.shown)];
  const shown = order.filter((i) => listed.has(i) || marked.has(i));
  const before = new Set(order.slice(0, order.indexOf(chosen) + 1));
  const last = shown.findLastIndex((i) => before.has(i));
  const from = shown[last] === chosen || by > 0 ? last : last + 1;
  if (shown.length) visit(shown[clamp(from + by, 0, shown.length - 1)]);
}

/** Changes the query. The open trace stays, unless a new filter leaves it out. */
async function ask(change, input = null) {
  saveEntry();
  const { text } = state.query;
  const filters = Object.keys(change).some((name) => name in NO_FILTERS);
  applyQuery(change);
  const stays = state.shown.includes(state.chosen) || (!filters && state.chosen != null);
  const opening = choose(stays ? state.chosen : state.shown[0]);
  addEntry(input);
  scrollListTo(0);
  await opening;
  if (openedNow() && (!stays || text !== state.query.text)) {
    findHits();
    // The window stays at the controls, where the reader may still be typing.
    if (currentHit() && !NARROW.matches) scrollTraceTo(...currentHit());
  }
  saveEntry();
}

function clearFilters() {
  ask(NO_FILTERS);
  showChosenRow();
}

/** With other columns or another width, and the reader where they were. */
function redraw() {
  hideTip();
  const place = openedNow() && placeNow();
  drawOverview();
  drawRows();
  if (!place) return;
  // While the figures are in sight it is they that stay put, and not the panes below them.
  if (place.panesAt > innerHeight / 4) place.panesAt = boxOf($("panes")).top;
  drawTrace(state.opened.position, state.opened.detail);
  returnTo(place);
}

function changeView(change) {
  Object.assign(state.view, change);
  redraw();
}

const toggleView = (name) => changeView({ [name]: !state.view[name] });
