// What is in sight, how to bring something there, and the reader's place in a trace.

/** There the trace stands under the list and scrolls with the page, and not in a pane of its own. */
const NARROW = matchMedia("(max-width: 1000px)");
const scroller = () => (NARROW.matches ? document.scrollingElement : $("detail"));

const stuckHeight = (node) =>
  node && getComputedStyle(node).position === "sticky" ? boxOf(node).height : 0;

/** The title, the curves and the headings stick one under the other. */
function measureCover() {
  const title = stuckHeight($("title"));
  $("curves")?.style.setProperty("top", `${title}px`);
  $("steps")?.firstChild.style.setProperty("top", `${title + stuckHeight($("curves"))}px`);
}

/** The top and the bottom of the part of the window in which this node can be read. */
function sightFor(node) {
  const pane = NARROW.matches ? { top: 0, bottom: innerHeight } : boxOf($("detail"));
  const covers = [
    $("title"),
    ...(node.closest("#steps") ? [$("curves"), $("steps").firstChild] : []),
  ];
  const top = covers.reduce((sum, cover) => sum + stuckHeight(cover), pane.top);
  return [Math.max(top, 0), Math.min(pane.bottom, innerHeight - boxOf($("unsaved")).height)];
}

function isInSight(node) {
  const [box, [top, bottom]] = [boxOf(node), sightFor(node)];
  return box.height > 0 && box.bottom > top && box.top < bottom;
}

/** The first of these nodes, in the order of the text, that reaches well below the line. */
function firstBelow(nodes, line) {
  let [low, high] = [0, nodes.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (boxOf(nodes[middle]).bottom > line + 12) high = middle;
    else low = middle + 1;
  }
  return nodes[low];
}

function firstPieceInSight() {
  if (!$("steps")) return null;
  const [line] = sightFor($("steps"));
  const text = firstBelow(all("#steps > .step:not(.folded > .thinks) .text"), line);
  return text && (firstBelow(text.children, line) ?? text.lastChild);
}

function showTraces() {
  if (NARROW.matches) $("detail").scrollIntoView();
  else $("panes").scrollIntoView({ block: "nearest" });
}

function unfoldAround(node) {
  if (node.closest(".thinks")) foldThinking(false);
  node.closest("details")?.setAttribute("open", "");
}

/** Scrolls the trace until a node, or a range in it, is in sight with some text before it. */
function scrollTraceTo(node, target = node) {
  unfoldAround(node);
  if (node.closest("#title")) return;
  if (node.matches(".question")) node.scrollTop += boxOf(target).top - boxOf(node).top;
  const [box, [top, bottom]] = [boxOf(target), sightFor(node)];
  const room = Math.max(0, bottom - top);
  const isWhole = box.top >= top - 1 && box.bottom <= bottom + 1;
  if (!isWhole) scroller().scrollBy(0, box.top - top - clamp(room - box.height, 0, room / 3));
  noteToken();
}

/** As `scrollTraceTo`, and the window moves to the trace too. */
function reveal(node, target = node) {
  if (!NARROW.matches || node.closest("#title")) showTraces();
  scrollTraceTo(node, target);
}

let laidOutAt = innerWidth;

/** Notes the first token in sight, by which the place is found again after a new layout. */
function noteToken() {
  if (!state.opened || innerWidth !== laidOutAt) return; // a new layout scrolls before it says so
  const [piece, [line]] = [firstPieceInSight(), sightFor($("steps") ?? $("detail"))];
  const isDeep = piece && boxOf($("steps")).top + stuckHeight($("steps").firstChild) < line - 1;
  state.opened.token = isDeep ? { at: piece.dataset.at, offset: boxOf(piece).top - line } : null;
}

function returnToToken() {
  laidOutAt = innerWidth;
  measureCover();
  const { at, offset } = state.opened?.token ?? {};
  const piece = pieceAt(at);
  if (piece) scroller().scrollBy(0, boxOf(piece).top - sightFor(piece)[0] - offset);
}

/** As plain values, which the browser's history can hold. */
function placeNow() {
  const { step, piece, hit, token } = state.opened;
  return {
    ...{ step, piece, hit, token },
    folded: $("steps")?.classList.contains("folded"),
    open: all("#detail details").map(({ open }) => open),
    inPane: $("detail").scrollTop,
    panesAt: boxOf($("panes")).top,
  };
}

function returnTo({ step, piece, hit, token, folded, open, inPane, panesAt }) {
  all("#detail details").forEach((each, n) => (each.open = open[n]));
  foldThinking(folded);
  pointAt(step);
  markPiece(piece);
  markHit(hit);
  scrollBy(0, boxOf($("panes")).top - panesAt);
  $("detail").scrollTop = inPane;
  state.opened.token = token;
  returnToToken();
}
