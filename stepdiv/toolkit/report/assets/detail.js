// One trace: its facts, its curves, and its steps shaded by entropy.

const BLOCKS = document.querySelectorAll("script.block");
const CONFIDENCE = "confidence/";

let unpacked = { number: null };
let opened = null;

function detailOf(i) {
  const number = Math.floor(i / DATA.block);
  if (unpacked.number !== number) {
    const bytes = Uint8Array.from(atob(BLOCKS[number].textContent), (c) => c.charCodeAt(0));
    const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
    unpacked = { number, details: new Response(stream).json() };
  }
  return unpacked.details.then((details) => details[i % DATA.block]);
}

const shadeOf = (entropy) => ({
  "--opacity": `${(100 * DATA.mostOpaque * clamp(entropy / DATA.darkestAt, 0, 1)).toFixed()}%`,
});

/** The step columns to show, in groups that share a chart. */
function groupsOf({ curves }) {
  const measure = $("measure").value;
  const name = DATA.measures[measure];
  const scalar = $("scalar").value.startsWith(CONFIDENCE)
    ? Object.keys(curves)[0]
    : $("scalar").value;
  const between = (table) => ({
    title: DATA.tables[table],
    columns: [
      { key: `${table}/${measure}`, name, heading: table.toUpperCase() },
      { key: `${table}/top_k/${measure}`, name: `${name}, top k`, heading: table.toUpperCase() },
    ],
  });
  const named = (key) => ({
    key,
    name: key.replace(CONFIDENCE, ""),
    heading: key.replace(CONFIDENCE, ""),
  });
  const confidences = Object.keys(curves).filter((key) => key.startsWith(CONFIDENCE));
  const isRanking = (key) => DATA.rankings.includes(key);
  const probabilities = confidences.filter((key) => !isRanking(key));
  const groups = [
    { title: `Step ${scalar}`, columns: [named(scalar)] },
    between("csd"),
    between("sfc"),
    { title: "Step confidence", columns: probabilities.map(named), range: [0, 1] },
    // Each ranking has a scale of its own.
    ...confidences.filter(isRanking).map((key) => ({ title: "Step score", columns: [named(key)] })),
  ];
  for (const group of groups) {
    group.columns = group.columns.filter(({ key }) => curves[key]?.some((x) => x != null));
    for (const column of group.columns) {
      column.values = curves[column.key];
      column.range = group.range ?? rangeOf([column.values, [0]], 0);
    }
  }
  return groups.filter(({ columns }) => columns.length);
}

/** The line ends that close a step are drawn as ↵, since blank lines would only take up room. */
function pieceOf(detail, at, excluded, closes) {
  const [text, entropy] = [detail.pieces[at], detail.entropy[at]];
  const kind = excluded.has(at) ? "excluded" : entropy == null ? "broken" : null;
  const classes = [kind, !text && "special", closes && /^[^\n]*\n\s*$/.test(text) && "closing"];
  const style = kind ? {} : shadeOf(entropy);
  return el(
    "span",
    { "data-at": at, class: classes.filter(Boolean).join(" ") || null, style },
    text,
  );
}

function describePiece(event) {
  const { at } = event.target.dataset;
  if (at === undefined) return hideTip();
  const { pieces, entropy, logprob, merged, measure } = opened.detail;
  const probability = logprob[at] == null ? null : Math.exp(logprob[at]);
  showTip(
    event,
    [
      pieces[at] ? JSON.stringify(pieces[at]) : "a special token, such as the end of the text",
      `${measure} ${fixed(entropy[at])} · probability ${fixed(probability)}`,
      merged[at] && `${merged[at]} tokens: their highest ${measure} and joint probability`,
      event.target.classList.contains("excluded") && "excluded: the model did not choose it",
    ].filter(Boolean),
  );
}

function stepsOf(i, detail, columns) {
  const [excluded, thinking] = [new Set(detail.excluded), new Set(detail.thinking)];
  const firstError = numberOf(META.get("first_error")?.[i]);
  return detail.starts.slice(0, -1).map((start, step) => {
    const suspect = detail.suspect?.step === step;
    const pieces = detail.pieces.slice(start, detail.starts[step + 1]);
    const last = pieces.findLastIndex((piece) => piece.trim());
    const tags = [
      suspect && el("span", { class: "tag" }, `▶ suspect: ${detail.suspect.why}`),
      step === firstError && el("span", { class: "tag wrong" }, "✗ labelled as the first error"),
    ];
    const text = pieces.map((_, n) => pieceOf(detail, start + n, excluded, n >= last));
    return el(
      "div",
      { class: suspect ? "step suspect" : "step", onpointermove: () => pointAt(step) },
      el("span", { class: "number" }, step, thinking.has(step) && el("small", {}, "thinks")),
      el("div", {}, tags, el("div", { class: "text", dir: "auto" }, text)),
      columns.map(({ values, range }) => meter(values[step], range, 3)),
    );
  });
}

/** Marks a step in the curves and among the rows. */
function pointAt(step, scroll = false) {
  if (!opened?.rows[step]) return;
  opened.rows[opened.step]?.classList.remove("current");
  opened.rows[(opened.step = step)].classList.add("current");
  for (const { cursor, X, top, bottom } of opened.plots)
    cursor.setAttribute("d", `M${X(step)},${top}V${bottom}`);
  if (scroll) {
    const [pane, curves] = [$("detail"), $("curves")];
    const covered = getComputedStyle(curves).position === "sticky" ? curves.offsetHeight : 0;
    pane.style.scrollPaddingTop = `${covered + 8}px`;
    opened.rows[step].scrollIntoView({ block: "nearest" });
  }
}

function drawCurves(groups, { starts, suspect }) {
  const charts = groups.map(({ title, columns, range }) => ({
    title,
    x_label: "step",
    x_range: [-0.5, starts.length - 1.5],
    y_range: range ?? rangeOf([columns[0].values, [0]], 0.1),
    ofSteps: true,
    series: columns.map(({ name, values }, n) => {
      return {
        name,
        pen: DATA.stepPens[n % DATA.stepPens.length],
        x: [...values.keys()],
        y: values,
      };
    }),
  }));
  return drawCharts($("curves"), charts, 112).map((drawn, n) => {
    const { plot, X, xOf, top, bottom } = drawn;
    if (suspect) {
      const width = clamp(X(1) - X(0), 3, 22);
      plot.prepend(
        svg("rect", {
          x: X(suspect.step) - width / 2,
          y: top,
          width,
          height: bottom - top,
          class: "suspect",
        }),
      );
    }
    const stepOf = (event) => Math.round(xOf(event));
    const onpointermove = (event) => {
      const step = stepOf(event);
      pointAt(step);
      showTip(event, [
        `step ${step}`,
        ...charts[n].series.map((s) => `${s.name}: ${fixed(s.y[step], 3)}`),
      ]);
    };
    const cursor = svg("path", { class: "cursor" });
    filled(plot, { onpointermove, onclick: (event) => pointAt(stepOf(event), true) }, [cursor]);
    return { ...drawn, cursor };
  });
}

function factsOf(i) {
  const meta = DATA.meta
    .filter(([name]) => name !== "question")
    .map(([name, values]) => [name, values[i]]);
  const facts = [
    ["answer", field("answer", i) ?? "none"],
    ...meta.filter(([name]) => name === "reference"),
    ["confidence", fixed(field("confidence", i), 3)],
    ["gate", field("gate", i)],
    ["tokens", field("tokens", i)],
    ...meta.filter(([name]) => name !== "reference"),
  ];
  const short = (value) =>
    typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(4) : value;
  const fact = ([name, value]) =>
    el("div", {}, el("dt", {}, name), el("dd", { dir: "auto", title: value }, short(value)));
  return el("dl", { class: "facts" }, facts.filter(([, value]) => value != null).map(fact));
}

function shadeKey(measure) {
  const levels = Array.from({ length: DATA.darkestAt + 1 }, (_, x) =>
    el("span", { style: shadeOf(x) }, x < DATA.darkestAt ? x : `${x}+`),
  );
  return el("span", { class: "key" }, `token ${measure}, in nats `, levels);
}

function drawTrace(i, detail) {
  const groups = groupsOf(detail);
  const columns = groups.flatMap((group) => group.columns);
  const rows = stepsOf(i, detail, columns);
  const headings = columns.map(({ heading }) => el("span", { title: heading }, heading));
  const prompt =
    detail.prompt &&
    el(
      "details",
      {},
      el("summary", {}, "the whole prompt"),
      el("p", { class: "text", dir: "auto" }, detail.prompt),
    );
  refill(
    $("detail"),
    el(
      "h2",
      {},
      el("bdi", {}, nameOf(i)),
      el("span", { class: `tag ${labelOf(i)}` }, `${MARKS[labelOf(i)]} ${labelOf(i)}`),
      field("flags", i) && el("span", { class: "tag unlabelled" }, field("flags", i)),
    ),
    el("p", { class: "question", dir: "auto" }, questionOf(i)),
    factsOf(i),
    prompt,
    el("div", { id: "curves" }),
    rows.length
      ? el(
          "div",
          {
            id: "steps",
            style: { "--columns": Math.max(1, columns.length) },
            onpointermove: describePiece,
            onpointerleave: hideTip,
          },
          el("div", { class: "step headings" }, el("span", {}, "step"), shadeKey(detail.measure), headings),
          rows,
        )
      : el("p", { class: "text quiet", dir: "auto" }, DATA.texts[i] || "This trace has no tokens."),
  );
  opened = { detail, rows, step: -1, plots: drawCurves(rows.length > 1 ? groups : [], detail) };
}

async function openTrace(i) {
  const detail = i == null ? null : await detailOf(i);
  if (i !== chosen) return; // another was chosen in the meantime
  hideTip();
  if (detail) drawTrace(i, detail);
  else {
    opened = null;
    refill(
      $("detail"),
      el(
        "p",
        { class: "quiet" },
        SIZE ? "No trace matches. Press x to clear the filters." : "This run has no traces.",
      ),
    );
  }
  if ($("detail").dataset.trace !== `${i}`) {
    $("detail").scrollTop = 0;
    $("detail").dataset.trace = i;
    history.replaceState(null, "", `#${i ?? ""}`);
  }
}
