// The current step and the chosen token of the open trace.

const pieceAt = (at) => $("steps")?.querySelector(`[data-at="${at}"]`);

/** Marks a step in the curves and among the rows. What was said of another step goes. */
function pointAt(step) {
  const { opened } = state;
  if (!opened?.rows[step] || step === opened.step) return;
  hideTip();
  markPiece(null);
  opened.rows[opened.step]?.classList.remove("current");
  opened.rows[(opened.step = step)].classList.add("current");
  for (const { cursor, X, top, bottom } of opened.plots)
    cursor.setAttribute("d", `M${X(step)},${top}V${bottom}`);
}

function markPiece(at) {
  if (state.opened.piece != null) pieceAt(state.opened.piece).classList.remove("chosen");
  if ((state.opened.piece = at) != null) pieceAt(at).classList.add("chosen");
}

function goToStep(step) {
  const row = state.opened?.rows[step];
  if (!row) return;
  pointAt(step);
  reveal(row);
}

/** From the current step if it is in sight. Otherwise it goes to the first one that is. */
function moveStep(by) {
  const { rows, step } = state.opened ?? {};
  if (!rows?.length) return;
  if (rows[step] && isInSight(rows[step])) goToStep(clamp(step + by, 0, rows.length - 1));
  else goToStep(rows.indexOf(firstPieceInSight()?.closest(".step")));
}

/** Shows one token's numbers to someone who has no mouse to point with. */
function choosePiece(at) {
  const piece = pieceAt(at);
  if (!piece) return;
  pointAt(state.opened.rows.indexOf(piece.closest(".step")));
  markPiece(at);
  reveal(piece);
  const { left, bottom } = piece.getClientRects()[0] ?? boxOf(piece);
  describePiece(piece, { clientX: left, clientY: bottom - 12 });
}

/** From the chosen token, or else it goes to the current step's first; but never out of sight. */
function movePiece(by) {
  const { detail, step, piece } = state.opened ?? {};
  if (!detail) return;
  const seen = (at) => at != null && pieceAt(at) && isInSight(pieceAt(at));
  if (seen(piece)) choosePiece(clamp(piece + by, 0, detail.pieces.length - 1));
  else if (seen(detail.starts[step])) choosePiece(detail.starts[step]);
  else choosePiece(Number(firstPieceInSight()?.dataset.at));
}

/** Of the open trace's pieces, a broken one or else that of the highest value. */
function highestPiece() {
  const excluded = new Set(state.opened?.detail.excluded);
  const values = state.opened?.detail.shade.map((x, at) => (excluded.has(at) ? -Infinity : +x));
  const highest = values?.reduce((a, b) => Math.max(a, b), -Infinity);
  return values?.findIndex((x) => Object.is(x, highest));
}

function otherInWords([other, instead]) {
  if (instead == null) return "the other model's likeliest token, and not the first model's";
  return `the other model would have written ${JSON.stringify(other)}`;
}

function describePiece(piece, point) {
  const { at } = piece.dataset;
  if (at === undefined) return hideTip();
  const { pieces, shade, others, logprob, merged, measure } = state.opened.detail;
  const probability = logprob[at] == null ? null : Math.exp(logprob[at]);
  showTip(
    piece,
    point,
    [
      pieces[at] ? JSON.stringify(pieces[at]) : "a special token, such as the end of the text",
      `${measure} ${(measure === "KL" ? fine : fixed)(shade[at])} · probability ${fine(probability, 2)}`,
      others[at] && otherInWords(others[at]),
      merged[at] && `${merged[at]} tokens: their highest ${measure} and joint probability`,
      piece.classList.contains("excluded") && "excluded: the model did not choose it",
      piece.classList.contains("doubtful") && "the part of the answer that it was least sure of",
    ].filter(Boolean),
  );
}
