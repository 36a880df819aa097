// The open trace's steps, with each token shaded by its uncertainty, or in a comparison its KL.

const darkestOf = (measure) => (measure === "KL" ? COMPARISON.darkestAt : DATA.darkestAt);

const shadeOf = (share) => ({
  "--opacity": `${(100 * DATA.mostOpaque * clamp(share, 0, 1)).toFixed()}%`,
});

function shadeKey(measure) {
  const level = (share) => {
    const value = +(share * darkestOf(measure)).toPrecision(3);
    return el("span", { style: shadeOf(share) }, share < 1 ? value : `${value}+`);
  };
  const levels = [0, 0.25, 0.5, 0.75, 1].map(level);
  const toggle = { id: "others", class: "link", onclick: () => toggleView("others") };
  return el(
    "span",
    { class: "key" },
    `token ${measure}, in nats `,
    levels,
    measure === "KL" && [" ", el("button", toggle, "what the other model would write")],
  );
}

/** The line ends that close a step are drawn as ↵, since blank lines would only take up room. */
function pieceOf(detail, at, excluded, closes) {
  const [text, value] = [detail.pieces[at], Number(detail.shade[at] ?? NaN)];
  const kind = excluded.has(at) ? "excluded" : Number.isNaN(value) ? "broken" : null;
  const classes = [
    kind,
    value === Infinity && "infinite",
    !text && "special",
    closes && /^[^\n]*\n\s*$/.test(text) && "closing",
    at >= detail.doubtful?.[0] && at < detail.doubtful[1] && "doubtful",
  ];
  const style = kind ? {} : shadeOf(value / darkestOf(detail.measure));
  const instead = detail.others[at]?.[1];
  return el(
    "span",
    { "data-at": at, class: classes.filter(Boolean).join(" ") || null, style },
    instead == null ? text : withAbove(text, instead.trim() ? instead : "␣"),
  );
}

/** A line may break at the spaces before and at the line ends after, so they stay outside. */
function withAbove(text, other) {
  const [, before, word, after] = /^((?: +(?=\S))?)([^\r\n]*)(.*)$/s.exec(text);
  // As an attribute it stays out of what is copied.
  const ruby = el("ruby", {}, word, el("rt", { "data-other": other }));
  return [before, before && el("wbr"), ruby, after];
}

function foldThinking(folded = !$("steps")?.classList.contains("folded")) {
  $("steps")?.classList.toggle("folded", folded);
  $("thinking")?.setAttribute("aria-expanded", !folded);
}

function stepsOf(i, detail, columns) {
  const [excluded, thinking] = [new Set(detail.excluded), new Set(detail.thinking)];
  const prefix = detail.measure === "KL" ? "" : "suspect: ";
  const firstError = numberOf(META.get("first_error")?.[i]);
  return detail.starts.slice(0, -1).map((start, step) => {
    const suspect = detail.suspect?.step === step;
    const pieces = detail.pieces.slice(start, detail.starts[step + 1]);
    const last = pieces.findLastIndex((piece) => piece.trim());
    const tags = [
      suspect && el("span", { class: "tag" }, `▶ ${prefix}${detail.suspect.why}`),
      step === firstError && el("span", { class: "tag wrong" }, "✗ labelled as the first error"),
    ];
    const classes = ["step", suspect && "suspect", thinking.has(step) && "thinks"];
    const text = pieces.map((_, n) => pieceOf(detail, start + n, excluded, n >= last));
    return el(
      "div",
      { class: classes.filter(Boolean).join(" "), onpointermove: () => pointAt(step) },
      el("span", { class: "number" }, step, thinking.has(step) && el("small", {}, "thinks")),
      el("div", {}, tags, el("div", { class: "text", dir: "auto" }, text)),
      columns.map(({ cells, range, text }) => meter(cells[step], range, text(cells[step]))),
    );
  });
}

function stepTable(detail, columns, rows) {
  const headings = columns.map(({ heading }) => el("span", { title: heading }, heading));
  const thinks = detail.thinking.length;
  const folded = thinks > 0 && thinks < rows.length;
  const fold = { id: "thinking", class: "section", "aria-expanded": !folded };
  return el(
    "div",
    {
      id: "steps",
      class: folded ? "folded" : null,
      style: { "--columns": Math.max(1, columns.length) },
      onpointermove: (event) => describePiece(event.target, event),
      onpointerleave: hideTipUnlessTouched,
      onclick: ({ target }) => target.dataset.at && choosePiece(+target.dataset.at),
    },
    el(
      "div",
      { class: "step headings" },
      el("span", {}, "step"),
      shadeKey(detail.measure),
      headings,
    ),
    thinks > 0 &&
      el(
        "button",
        { ...fold, onclick: () => foldThinking() },
        `thinking: ${counted(thinks, "step")}`,
      ),
    rows,
  );
}
