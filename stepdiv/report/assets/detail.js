// One trace: its title, its facts, its fellow samples and its JSON fields, above its steps.

function titleOf(i) {
  const tag = (kind, text) => el("span", { class: `tag ${kind}` }, text);
  return el(
    "div",
    { id: "title" },
    el(
      "h2",
      {},
      el("bdi", { title: nameOf(i) }, nameOf(i)),
      JUDGED && tag(labelOf(i), `${MARKS[labelOf(i)]} ${labelOf(i)}`),
      field("flags", i) && tag("unlabelled", field("flags", i)),
    ),
    hitButtons(),
    JUDGED && verdictButtons(i),
  );
}

function factsOf(i) {
  const meta = DATA.meta.map(([name, cells]) => [name, plainText(cells[i]), "searched"]);
  const facts = [
    ["mean KL", COMPARISON && (cellText("KL", i) ?? "–")],
    ["same top token", COMPARISON && (cellText("same top", i) ?? "–")],
    ["answer", JUDGED ? (cellText("answer", i) ?? "none") : null, "searched"],
    ...meta.filter(([name]) => name === "reference"),
    ["confidence", JUDGED ? (cellText("confidence", i) ?? "–") : null],
    ["gate", field("gate", i)],
    ["tokens", field("tokens", i)],
    ...meta.filter(([name]) => name !== "reference"),
  ];
  const fact = ([name, text, kind]) =>
    el("div", {}, el("dt", {}, name), el("dd", { class: kind, dir: "auto", title: text }, text));
  return el("dl", { class: "facts" }, facts.filter(([, text]) => text != null).map(fact));
}

function promptOf(i, { prompt }) {
  const text = DATA.chats[i] || prompt;
  const kind = DATA.chats[i] ? "text searched" : "text";
  const summary = el("summary", {}, "the whole prompt");
  return text && el("details", {}, summary, el("p", { class: kind, dir: "auto" }, text));
}

/** A problem's samples side by side, with their majority vote. */
function samplesOf(i) {
  const vote = DATA.votes.find(({ samples }) => samples.includes(i));
  if (!vote) return null;
  const share = ([answer, p]) => `${answer.slice(0, 40)} (${percent(p)})`;
  const card = (other) =>
    el(
      "button",
      { "aria-pressed": other === i, onclick: () => visit(other) },
      el(
        "b",
        { class: labelOf(other) },
        `${MARKS[labelOf(other)]} ${field("answer", other) ?? "no answer"}`,
      ),
      el("small", {}, `sample ${field("sample", other)} · ${cellText("confidence", other) ?? "–"}`),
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
      meter(probability, [0, 1], fine(probability, 2)),
    );
  const summary = el("summary", {}, "JSON fields, and how likely the model found each value");
  return fields.length > 0 && el("details", { id: "fields", open: "" }, summary, fields.map(row));
}

function drawTrace(i, detail) {
  const groups = groupsOf(detail);
  const columns = groups.flatMap((group) => group.columns);
  const rows = stepsOf(i, detail, columns);
  const text = DATA.texts[i] || "This trace has no tokens.";
  document.body.classList.toggle("no-others", !state.view.others);
  // The curves are measured first, while there are no steps to lay out.
  refill(
    $("detail"),
    titleOf(i),
    el("p", { class: "question searched", dir: "auto" }, DATA.questions[i]),
    factsOf(i),
    promptOf(i, detail),
    samplesOf(i),
    fieldsOf(detail),
    el("div", { id: "curves" }),
  );
  const card = $("samples")?.querySelector('[aria-pressed="true"]');
  card?.parentNode.scrollBy(boxOf(card).right - boxOf(card.parentNode).right, 0);
  const plots = drawCurves(rows.length > 1 ? groups : [], detail);
  $("detail").append(
    rows.length
      ? stepTable(detail, columns, rows)
      : el("p", { class: "text quiet searched", dir: "auto" }, text),
  );
  state.opened = { position: i, detail, rows, plots, step: -1, piece: null, token: null };
  findHits();
  drawVerdicts();
}

function whyNoTrace(missing) {
  if (!SIZE) return "This run has no traces.";
  if (missing) return `There is no trace ${missing} in this report. It has 0 to ${SIZE - 1}.`;
  return "No trace matches. Press x to clear the filters.";
}

/** `missing` is what an address asked for in vain. */
function drawNoTrace(missing) {
  state.opened = null;
  refill($("detail"), el("p", { class: "quiet", role: "alert" }, whyNoTrace(missing)));
}
