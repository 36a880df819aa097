// The keyboard, and the start.

function redraw() {
  drawOverview();
  drawRows();
  redrawTrace();
}

function nextMeasure() {
  $("measure").selectedIndex = ($("measure").selectedIndex + 1) % $("measure").length;
  redraw();
}

const only = (label) => () => JUDGED && ask({ label });
const toStep = (by) => () =>
  opened && pointAt(clamp(opened.step + by, 0, opened.rows.length - 1), true);
const toTrace = (by) => () => {
  $("panes").scrollIntoView({ block: "nearest" });
  move(by);
};

const KEYS = {
  j: toTrace(1),
  k: toTrace(-1),
  n: toStep(1),
  p: toStep(-1),
  s: () => pointAt(opened?.detail.suspect?.step, true),
  a: only("all"),
  r: only("right"),
  w: only("wrong"),
  u: only("unlabelled"),
  l: () => movePiece(1),
  h: () => movePiece(-1),
  d: () => choosePiece(COMPARISON ? highestPiece() : opened?.detail.doubtful?.[0]),
  o: toggleOthers,
  t: () => foldThinking(),
  1: () => giveVerdict("right"),
  0: () => giveVerdict("wrong"),
  v: () => JUDGED && ask({ review: !query.review }),
  x: clearFilters,
  ArrowRight: () => movePiece(1),
  ArrowLeft: () => movePiece(-1),
  Escape: hideTip,
  m: nextMeasure,
  f: foldOverview,
  "/": () => $("search").select(),
  "?": () => $("keys").showModal(),
};

const LIST_KEYS = {
  ArrowDown: toTrace(1),
  ArrowUp: toTrace(-1),
  PageDown: toTrace(10),
  PageUp: toTrace(-10),
  Home: toTrace(-Infinity),
  End: toTrace(Infinity),
};

function actionFor({ key, target }) {
  if (!target.matches("input, select"))
    return (target === $("list") && LIST_KEYS[key]) || KEYS[key];
  if (key === "Enter" && target === $("value")) return addFilter;
  const leaves = key === "Escape" || (key === "Enter" && target.matches("input"));
  return leaves ? () => $("list").focus() : null;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("keys").open) return;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
});

let resizing;
addEventListener("resize", () => {
  restorePlace();
  clearTimeout(resizing);
  resizing = setTimeout(redraw, 100);
});
addEventListener("scroll", notePlace, true);
for (const gesture of ["wheel", "touchmove"]) addEventListener(gesture, hideTip, { passive: true });
addEventListener("popstate", followAddress);
$("scalar").onchange = $("measure").onchange = redraw;
$("show-keys").onclick = KEYS["?"];
history.scrollRestoration = "manual";

setUpOverview();
setUpList();
drawOverview();
drawVerdicts();
followAddress();
