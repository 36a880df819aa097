// The open trace's step columns, and their curves.

const CONFIDENCE = "confidence/";
const SHORT_NAMES = new Map([
  [KL, "KL"],
  ["compare/reverse_kl", "reverse KL"],
  ["compare/js", "JS"],
  ["compare/hellinger", "Hellinger"],
  ["compare/logprob", "other's logprob"],
  ["compare/same_top", "same top"],
]);

/** The step columns to show, in groups that share a chart. */
function groupsOf({ curves }) {
  const { measure } = state.view;
  const name = DATA.measures[measure];
  const scalar = state.view.scalar.startsWith(CONFIDENCE)
    ? (Object.keys(curves).find((key) => key !== KL) ?? "logprob")
    : state.view.scalar;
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
    ...confidences
      .filter(isRanking)
      .map((key) => ({ title: "Step ranking", columns: [named(key)] })),
  ];
  for (const group of groups) {
    group.columns = group.columns.filter(({ key }) => curves[key]?.some((x) => x != null));
    for (const column of group.columns) {
      column.values = finiteOnly(curves[column.key]);
      column.cells = curves[column.key];
      const mayBeTiny = SHORT_NAMES.has(column.key) || column.key.startsWith(CONFIDENCE);
      column.text = mayBeTiny ? fine : (x) => fixed(x, 3);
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
    let step = 0;
    const onpointermove = (event) => {
      step = Math.round(xOf(event));
      pointAt(step);
      showTip(plot, event, [
        `step ${step}`,
        ...groups[n].columns.map(({ name, cells, text }) => `${name}: ${text(cells[step])}`),
      ]);
    };
    const cursor = svg("path", { class: "cursor" });
    // A click's position is rounded to a pixel, which may hold several steps.
    const onclick = () => goToStep(step);
    filled(plot, { onpointermove, onpointerdown: onpointermove, onclick }, [cursor]);
    return { ...drawn, cursor };
  });
}
