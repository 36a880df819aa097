// One trace: its facts, its fellow samples, its JSON fields and its curves.

const BLOCKS = document.querySelectorAll("script.block");
const CONFIDENCE = "confidence/";
const SHORT_NAMES = new Map([
  [KL, "KL"],
  ["compare/reverse_kl", "reverse KL"],
  ["compare/js", "JS"],
  ["compare/hellinger", "Hellinger"],
  ["compare/logprob", "other's logprob"],
  ["compare/same_top", "same top"],
]);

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

/** The step columns to show, in groups that share a chart. */
function groupsOf({ curves }) {
  const measure = $("measure").value;
  const name = DATA.measures[measure];
  const scalar = $("scalar").value.startsWith(CONFIDENCE)
    ? (Object.keys(curves).find((key) => key !== KL) ?? "logprob")
    : $("scalar").value;
  const between = (table) => ({
    title: DATA.tables[table],
    columns: [
      { key: `${table}/${measure}`, name, heading: table.toUpperCase() },
      { key: `${table}/top_k/${measure}`, name: `${name}, top k`, heading: table.toUpperCase() },
    ],
  });
  const named = (key) => {
    const name = SHORT_NAMES.get(key) ?? key.replace(CONFIDENCE, "");
    return { key, name, heading: name };
  };
  const confidences = Object.keys(curves).filter((key) => key.startsWith(CONFIDENCE));
  const isRanking = (key) => DATA.rankings.includes(key);
  const probabilities = confidences.filter((key) => !isRanking(key));
  const groups = [
    { title: "Step KL", columns: [named(KL)] },
    { title: `Step ${SHORT_NAMES.get(scalar) ?? scalar}`, columns: [named(scalar)] },
    between("csd"),
    between("sfc"),
    { title: "Step confidence", columns: probabilities.map(named), range: [0, 1] },
    // Each ranking has a scale of its own.
    ...confidences.filter(isRanking).map((key) => ({ title: "Step score", columns: [named(key)] })),
  ];
  for (const group of groups) {
    group.columns = group.columns.filter(({ key }) => curves[key]?.some((x) => x != null));
    for (const column of group.columns) {
      column.values = finiteOnly(curves[column.key]);
      column.cells = curves[column.key];
      column.text = SHORT_NAMES.has(column.key) ? klText : (x) => fixed(x, 3);
      column.range = group.range ?? rangeOf([column.values, [0]], 0);
    }
  }
  return groups.filter(({ columns }) => columns.length);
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
        ...groups[n].columns.map(({ name, cells, text }) => `${name}: ${text(cells[step])}`),
      ]);
    };
    const cursor = svg("path", { class: "cursor" });
    filled(
      plot,
      {
        onpointermove,
        onpointerdown: onpointermove,
        onclick: (event) => pointAt(stepOf(event), true),
      },
      [cursor],
    );
    return { ...drawn, cursor };
  });
}

function factsOf(i) {
  const meta = DATA.meta
    .filter(([name]) => name !== "question")
    .map(([name, values]) => [name, values[i]]);
  const facts = [
    ["mean KL", COMPARISON && klText(field("KL", i))],
    ["same top token", COMPARISON && percent(field("same top", i))],
    ["answer", JUDGED ? (field("answer", i) ?? "none") : null],
    ...meta.filter(([name]) => name === "reference"),
    ["confidence", JUDGED ? fixed(field("confidence", i), 3) : null],
    ["gate", field("gate", i)],
    ["tokens", field("tokens", i)],
    ...meta.filter(([name]) => name !== "reference"),
  ];
  const short = (value) =>
    typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(15) : value;
  const fact = ([name, value]) =>
    el("div", {}, el("dt", {}, name), el("dd", { dir: "auto", title: value }, short(value)));
  return el("dl", { class: "facts" }, facts.filter(([, value]) => value != null).map(fact));
}

/** A problem's samples side by side, with their majority vote. */
function samplesOf(i) {
  const vote = DATA.votes.find(({ samples }) => samples.includes(i));
  if (!vote) return null;
  const share = ([answer, p]) => `${answer.slice(0, 40)} (${fixed(100 * p, 0)}%)`;
  const card = (other) =>
    el(
      "button",
      { "aria-pressed": other === i, onclick: () => visit(other) },
      el(
        "b",
        { class: labelOf(other) },
        `${MARKS[labelOf(other)]} ${field("answer", other) ?? "no answer"}`,
      ),
      el("small", {}, `sample ${field("sample", other)} · ${fixed(field("confidence", other))}`),
      el("span", { dir: "auto" }, DATA.texts[other].slice(-160)),
    );
  return el(
    "details",
    { id: "samples", open: "" },
    el("summary", {}, `majority vote: ${vote.shares.slice(0, 5).map(share).join(", ") || "none"}`),
    el("div", {}, vote.samples.map(card)),
  );
}

function fieldsOf({ fields }) {
  const row = ([path, text, probability, [first]]) =>
    el(
      "button",
      { onclick: () => choosePiece(first) },
      el("code", {}, path),
      el("span", { dir: "auto" }, text),
      meter(probability, [0, 1]),
    );
  const summary = el("summary", {}, "JSON fields, and how likely the model found each value");
  return fields.length > 0 && el("details", { id: "fields", open: "" }, summary, fields.map(row));
}

function drawTrace(i, detail) {
  const groups = groupsOf(detail);
  const columns = groups.flatMap((group) => group.columns);
  const rows = stepsOf(i, detail, columns);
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
      JUDGED && el("span", { class: `tag ${labelOf(i)}` }, `${MARKS[labelOf(i)]} ${labelOf(i)}`),
      field("flags", i) && el("span", { class: "tag unlabelled" }, field("flags", i)),
      JUDGED && verdictButtons(),
    ),
    el("p", { class: "question", dir: "auto" }, questionOf(i)),
    factsOf(i),
    prompt,
    samplesOf(i),
    fieldsOf(detail),
    el("div", { id: "curves" }),
    rows.length
      ? stepTable(detail, columns, rows)
      : el("p", { class: "text quiet", dir: "auto" }, DATA.texts[i] || "This trace has no tokens."),
  );
  opened = { detail, rows, step: -1, plots: drawCurves(rows.length > 1 ? groups : [], detail) };
  measureCurves();
  drawVerdicts();
}

/** With other columns or another width, and the reader where they were. */
function redrawTrace() {
  if (!opened || $("detail").dataset.trace !== `${chosen}`) return;
  const [{ detail, step }, folded] = [opened, $("steps")?.classList.contains("folded")];
  const open = [...$("detail").querySelectorAll("details")].map((each) => each.open);
  const { scrollTop } = scroller();
  drawTrace(chosen, detail);
  $("detail")
    .querySelectorAll("details")
    .forEach((each, n) => (each.open = open[n]));
  foldThinking(folded);
  pointAt(step);
  scroller().scrollTop = scrollTop;
  restorePlace();
}

function whyNoTrace(missing) {
  if (!SIZE) return "This run has no traces.";
  if (missing) return `There is no trace ${missing} in this report. It has 0 to ${SIZE - 1}.`;
  return "No trace matches. Press x to clear the filters.";
}

async function openTrace(i, missing) {
  const detail = i == null ? null : await detailOf(i);
  if (i !== chosen) return; // another was chosen in the meantime
  hideTip();
  opened = place = null;
  if (detail) drawTrace(i, detail);
  else refill($("detail"), el("p", { class: "quiet", role: "alert" }, whyNoTrace(missing)));
  $("detail").scrollTop = 0;
  $("detail").dataset.trace = i;
}
