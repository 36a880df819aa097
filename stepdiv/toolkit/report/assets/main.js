// The keyboard, and the start.

function redraw() {
  drawOverview();
  drawRows();
  openTrace(chosen);
}

function nextMeasure() {
  $("measure").selectedIndex = ($("measure").selectedIndex + 1) % $("measure").length;
  redraw();
}

const only = (label) => () => ask({ label });
const toStep = (by) => () =>
  opened && pointAt(clamp(opened.step + by, 0, opened.rows.length - 1), true);
const toTrace = (by) => () => {
  document.querySelector("main").scrollIntoView({ block: "nearest" });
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
  x: () => clearFilters(chosen),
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

const linked = () => (/^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : null);

let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(redraw, 100);
});
addEventListener("hashchange", () => clearFilters(linked()));
$("scalar").onchange = $("measure").onchange = redraw;
$("show-keys").onclick = KEYS["?"];

setUpOverview();
setUpList();
drawOverview();
ask({}, linked());
