// Where a reviewer's verdicts are kept.
//
// A browser may give all local files one store, so each key names the report as well as the trace.
// A verdict has a key to itself, so that no tab writes over what another has stored. Nothing is ever
// removed, and no other report's verdict is written.

const IDS = new Set(JUDGED ? DATA.ids : []);
const keyOf = (report, id) => `stepdiv report ${report} ${id}`;
/** With a report's name after it, this holds when that report was last used from this file. */
const OF_THIS_FILE = `stepdiv file ${location.pathname} `;
/** The first release kept all reports' verdicts together. */
const version1KeyOf = (i) => `stepdiv verdict ${DATA.version1Ids[i]}`;

/** Empty where the browser refuses storage. */
function readStore() {
  try {
    return new Map(Object.entries(localStorage));
  } catch {
    return new Map();
  }
}

/** False where storage is refused or full. */
function store(key, value) {
  try {
    localStorage.setItem(key, value);
    return true;
  } catch {
    return false;
  }
}

const isVerdict = (value) => value === "right" || value === "wrong";

/** Those that no page may be left to show: the first release's, and those of replaced reports. */
function earlierVerdicts(stored) {
  const reports = [...stored]
    .filter(([key]) => key.startsWith(OF_THIS_FILE))
    .sort(([, a], [, b]) => b - a)
    .map(([key]) => key.slice(OF_THIS_FILE.length));
  const earlier = new Map();
  for (const [i, id] of DATA.ids.entries()) {
    if (!IDS.has(id) || state.verdicts.has(id)) continue;
    const keys = [...reports.map((report) => keyOf(report, id)), version1KeyOf(i)];
    const latest = stored.get(keys.find((key) => stored.has(key)));
    if (isVerdict(latest)) earlier.set(id, latest);
  }
  return earlier;
}

function loadVerdicts() {
  const stored = readStore();
  // One that has vanished went with the browser's data, and this page has the last copy.
  for (const [id, verdict] of state.verdicts)
    if (verdict && !stored.has(keyOf(DATA.report, id))) state.unsaved.set(id, verdict);
  for (const id of IDS) {
    const verdict = state.unsaved.get(id) ?? stored.get(keyOf(DATA.report, id));
    if (isVerdict(verdict) || verdict === "") state.verdicts.set(id, verdict);
  }
  state.earlier = earlierVerdicts(stored);
}

/** Stores these pairs of an id and a verdict, and tries again with those that failed before. */
function saveVerdicts(given) {
  for (const [id, verdict] of given) {
    state.verdicts.set(id, verdict);
    state.unsaved.set(id, verdict);
    state.downloaded = false;
  }
  for (const [id, verdict] of state.unsaved) {
    const key = keyOf(DATA.report, id);
    // Taking back one that never was stored leaves nothing to save.
    if (store(key, verdict) || (!verdict && !readStore().has(key))) state.unsaved.delete(id);
  }
  if (state.verdicts.size) store(OF_THIS_FILE + DATA.report, Date.now());
}

/** What another tab has just stored is newer than what this one could not. */
function yieldTo({ key, newValue }) {
  if (newValue == null) return;
  for (const id of state.unsaved.keys())
    if (key === keyOf(DATA.report, id)) state.unsaved.delete(id);
}
