// The keyboard.

function nextMeasure() {
  const measures = Object.keys(DATA.measures);
  const next = measures[(measures.indexOf(state.view.measure) + 1) % measures.length];
  if (next) changeView({ measure: next });
}

const only = (label) => () => JUDGED && ask({ label });
const marks = (verdict) => () => giveVerdict(state.chosen, verdict);

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  n: () => moveStep(1),
  p: () => moveStep(-1),
  s: () => goToStep(state.opened?.detail.suspect?.step),
  l: () => movePiece(1),
  h: () => movePiece(-1),
  ArrowRight: () => movePiece(1),
  ArrowLeft: () => movePiece(-1),
  d: () => choosePiece(COMPARISON ? highestPiece() : state.opened?.detail.doubtful?.[0]),
  ".": () => moveHit(1),
  ",": () => moveHit(-1),
  1: marks("right"),
  0: marks("wrong"),
  c: marks(""),
  a: only("all"),
  r: only("right"),
  w: only("wrong"),
  u: only("unlabelled"),
  v: () => JUDGED && ask({ review: !state.query.review }),
  x: clearFilters,
  t: () => foldThinking(),
  o: () => COMPARISON && toggleView("others"),
  f: () => toggleView("figures"),
  m: nextMeasure,
  "/": () => $("search").select(),
  "?": () => $("keys").showModal(),
};

const LIST_KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  PageDown: () => move(10),
  PageUp: () => move(-10),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
};

function leaveSearch() {
  $("list").focus({ preventScroll: true });
  moveHit(0);
}

function actionFor({ key, target }) {
  if (!target.matches("input, select"))
    return (target === $("list") && LIST_KEYS[key]) || KEYS[key];
  if (key === "Enter" && target === $("value")) return addFilter;
  if (key === "Enter" && target === $("search")) return leaveSearch;
  const leaves = key === "Escape" || (key === "Enter" && target.matches("input"));
  return leaves ? () => $("list").focus() : null;
}

function setUpKeys() {
  addEventListener("keydown", (event) => {
    const { ctrlKey, metaKey, altKey, isComposing } = event;
    const action = actionFor(event);
    if (!action || ctrlKey || metaKey || altKey || isComposing || $("keys").open) return;
    event.preventDefault();
    action();
  });
  $("show-keys").onclick = KEYS["?"];
}
