// Keeps the reader's place in a trace while its text is laid out anew.

const SHOWN_STEPS = "#steps > .step:not(.headings, .folded > .thinks)";

let place = null;
let settling = null;
let laidOutAt = innerWidth;

const scroller = () =>
  $("detail").scrollHeight > $("detail").clientHeight + 1 ? $("detail") : document.scrollingElement;

/** Where the text comes out from under the curves and the headings, which stay on screen. */
const readingLine = () =>
  Math.max(0, document.querySelector(".step.headings")?.getBoundingClientRect().bottom ?? 0);

/** The first of these nodes, in the order of the text, that reaches below the line. */
function firstBelow(nodes, line) {
  let [low, high] = [0, nodes.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (nodes[middle].getBoundingClientRect().bottom > line) high = middle;
    else low = middle + 1;
  }
  return nodes[low];
}

function notePlace() {
  if (settling || innerWidth !== laidOutAt) return; // a new layout scrolls before it says so
  const [rows, line] = [document.querySelectorAll(SHOWN_STEPS), readingLine()];
  const deep = rows[0]?.getBoundingClientRect().top < line - 1;
  const piece =
    deep && firstBelow(firstBelow(rows, line)?.querySelectorAll("[data-at]") ?? [], line);
  place = piece ? { at: piece.dataset.at, top: piece.getBoundingClientRect().top - line } : null;
}

/** Rows out of sight have only an estimated height, so the place is found over a few frames. */
function restorePlace(frames = 8) {
  cancelAnimationFrame(settling);
  laidOutAt = innerWidth;
  const piece = place && pieceAt(place.at);
  // The first scroll may move the headings to where they stick, and the second allows for that.
  for (const _ of piece ? [1, 2] : [])
    scroller().scrollBy(0, piece.getBoundingClientRect().top - readingLine() - place.top);
  settling = piece && frames ? requestAnimationFrame(() => restorePlace(frames - 1)) : null;
}

/** Tells the style sheet how much of the pane's top the curves cover. */
function measureCurves() {
  const sticks = $("curves") && getComputedStyle($("curves")).position === "sticky";
  document.body.style.setProperty("--covered", `${sticks ? $("curves").offsetHeight : 0}px`);
}
