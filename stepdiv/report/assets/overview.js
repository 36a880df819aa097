// The headline numbers and the figures of the whole run.

function drawOverview() {
  if ($("overview").hidden) return;
  const measure = $("measure").value;
  const along = [
    ...(COMPARISON ? [KL] : []),
    $("scalar").value,
    ...["csd", "sfc"].flatMap((table) => [`${table}/${measure}`, `${table}/top_k/${measure}`]),
  ];
  const [first, ...rest] = DATA.splits[$("split").value]?.charts ?? [];
  // On a wide screen this makes two rows, with the split in the last column.
  const charts = [...along.map((name) => DATA.trajectories[name]), first, ...DATA.curves, ...rest];
  drawFigures($("figures"), charts.filter(Boolean));
  if (COMPARISON) drawFigures($("kl-figures"), COMPARISON.charts);
}

function drawFigures(grid, charts) {
  drawCharts(grid, charts, 168).forEach(({ plot, xOf }, i) => {
    plot.onpointermove = plot.onpointerdown = (event) =>
      showTip(event, readings(charts[i], xOf(event)));
  });
}

function listWorstSteps() {
  const open = async (i, step) => {
    await visit(i);
    showTraces();
    pointAt(step, true);
  };
  const row = ([kl, i, step, text]) =>
    el(
      "button",
      { onclick: () => open(i, step) },
      el("b", {}, kl),
      el("span", { dir: "auto" }, text),
      el("small", {}, `trace ${i}, step ${step}`),
    );
  refill($("worst"), el("h3", {}, "Steps of the highest mean KL"), COMPARISON.worstSteps.map(row));
  $("worst").hidden = !COMPARISON.worstSteps.length;
}

function foldOverview() {
  $("overview").hidden = !$("overview").hidden;
  $("fold").setAttribute("aria-expanded", !$("overview").hidden);
  drawOverview();
}

function setUpOverview() {
  const headline = ([name, value, remark]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, el("b", {}, value), " ", remark));
  refill($("headlines"), [...(COMPARISON?.headlines ?? []), ...DATA.headlines].map(headline));
  if (COMPARISON) listWorstSteps();
  $("notes").textContent = DATA.notes.join(" ");
  const scalars =
    COMPARISON?.scalars ??
    Object.keys(DATA.trajectories).filter((name) => !/^(csd|sfc)\//.test(name));
  offer(
    $("scalar"),
    (scalars.length ? scalars : ["entropy"]).map((name) => [name, name]),
  );
  offer($("measure"), Object.entries(DATA.measures));
  $("measure").parentNode.hidden = !$("measure").length;
  offer(
    $("split"),
    DATA.splits.map(({ column }, i) => [i, column]),
  );
  $("split").parentNode.hidden = DATA.splits.length < 2;
  $("split").onchange = drawOverview;
  $("fold").onclick = foldOverview;
}
