// The headline numbers and the figures of the whole run.

const MENUS = ["scalar", "measure", "split"];

function drawOverview() {
  const { scalar, measure, split, figures } = state.view;
  for (const name of MENUS) $(name).value = state.view[name];
  $("overview").hidden = !figures;
  $("fold").setAttribute("aria-expanded", figures);
  if (!figures) return;
  const along = [
    ...(COMPARISON ? [KL] : []),
    scalar,
    ...["csd", "sfc"].flatMap((table) => [`${table}/${measure}`, `${table}/top_k/${measure}`]),
  ];
  const [first, ...rest] = DATA.splits[split]?.charts ?? [];
  // On a wide screen this makes two rows, with the split in the last column.
  const charts = [...along.map((name) => DATA.trajectories[name]), first, ...DATA.curves, ...rest];
  drawFigures($("figures"), charts.filter(Boolean));
  if (COMPARISON) drawFigures($("kl-figures"), COMPARISON.charts);
}

function drawFigures(grid, charts) {
  drawCharts(grid, charts, 168).forEach(({ plot, xOf }, i) => {
    plot.onpointermove = plot.onpointerdown = (event) =>
      showTip(plot, event, readings(charts[i], xOf(event)));
  });
}

function listWorstSteps() {
  const open = async (i, step) => {
    await visit(i);
    goToStep(step);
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
  for (const name of MENUS) {
    const values = [...$(name).options].map(({ value }) => value);
    if (!values.includes(state.view[name])) state.view[name] = values[0] ?? "";
    $(name).onchange = () => changeView({ [name]: $(name).value });
  }
  $("fold").onclick = () => toggleView("figures");
}
