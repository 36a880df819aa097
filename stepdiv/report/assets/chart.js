// Draws the Chart of chart.py as SVG.

const LINE = 1.8;

function ticksOf([low, high], most, whole) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const nice = [1, 2, 5, 10].map((m) => m * power).find((size) => size >= rough * 0.999);
  const size = whole ? Math.max(1, nice) : nice;
  const digits = clamp(-Math.floor(Math.log10(size) + 1e-9), 0, 8);
  const first = Math.ceil(low / size - 1e-9);
  const length = Math.floor(high / size + 1e-9) - first + 1;
  return Array.from({ length }, (_, i) => [(first + i) * size, fixed((first + i) * size, digits)]);
}

function rangeOf(lists, margin) {
  const known = lists.flat().filter((x) => x != null);
  if (!known.length) return [0, 1];
  const low = known.reduce((a, b) => Math.min(a, b));
  const high = known.reduce((a, b) => Math.max(a, b));
  const room = high > low ? (high - low) * margin : Math.max(0.5, Math.abs(high) / 10);
  return [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
}

/** The runs of indices at which the values are known. A curve never bridges a gap. */
function runsOf(values) {
  const runs = [];
  values.forEach((value, i) => {
    if (value == null) return;
    if (values[i - 1] == null) runs.push([]);
    runs.at(-1).push(i);
  });
  return runs;
}

const stroke = (pen, d, width = LINE) =>
  svg("path", {
    d,
    class: "line",
    "stroke-width": width,
    "stroke-dasharray": DATA.dashes[pen].map((x) => x * LINE).join(" ") || null,
  });

const dot = (pen, cx, cy, r) =>
  svg("circle", { cx, cy, r, class: DATA.dashes[pen].length ? "dot hollow" : "dot" });

const inked = (pen) => ({ style: { color: `var(--${pen})` } });

function drawSeries({ pen, x, y, low, high, mark }, X, Y, ofSteps) {
  const [dotted, crowded] = [ofSteps && x.length <= 40, ofSteps && x.length > 100];
  const at = (values) => (i) => `${X(x[i]).toFixed(1)},${Y(values[i]).toFixed(1)}`;
  const [runs, bands] = [runsOf(y), runsOf(low ?? [])];
  const dots = (which, r) => which.map((i) => dot(pen, X(x[i]), Y(y[i]), r));
  if (mark === "points") {
    const d = bands
      .flat()
      .map((i) => `M${at(low)(i)}L${at(high)(i)}`)
      .join("");
    return svg("g", inked(pen), svg("path", { d, class: "whisker" }), dots(runs.flat(), 3.5));
  }
  const outline = (run) =>
    `M${run.map(at(low)).join("L")}L${run.map(at(high)).reverse().join("L")}Z`;
  return svg(
    "g",
    inked(pen),
    svg("path", { d: bands.map(outline).join(""), class: "band" }),
    stroke(pen, runs.map((run) => `M${run.map(at(y)).join("L")}`).join(""), crowded ? 0.6 : LINE),
    dots(runs.filter((run) => dotted || run.length === 1).flat(), 2.5),
  );
}

function legendOf(chart) {
  const sample = ({ pen, mark }) =>
    svg(
      "svg",
      { width: 18, height: 10, ...inked(pen) },
      mark === "points" ? dot(pen, 9, 5, 3.5) : stroke(pen, "M0,5H18"),
    );
  const entries = chart.series.filter((series) => series.name);
  return el(
    "div",
    { class: "legend" },
    entries.map((s) => el("span", {}, sample(s), el("bdi", {}, s.name))),
  );
}

/** What each series holds nearest to x, in words. */
function readings(chart, x) {
  const digits = chart.y_label === "traces" ? 0 : 3;
  const text = COMPARISON && digits ? fine : (value) => fixed(value, digits);
  const category = chart.categories?.[Math.round(x)];
  const lines = chart.series
    .filter((series) => series.name)
    .map((s) => {
      const i = s.x.reduce(
        (best, v, j) => (Math.abs(v - x) < Math.abs(s.x[best] - x) ? j : best),
        0,
      );
      const interval =
        s.low?.[i] == null || (s.high[i] === s.y[i] && s.mark === "line")
          ? ""
          : ` (${text(s.low[i])} to ${text(s.high[i])})`;
      const where = category ? "" : ` at ${fixed(s.x[i])}`;
      return `${s.name}: ${text(s.y[i])}${interval}${where}${s.notes[i] ? `, ${s.notes[i]}` : ""}`;
    });
  return category ? [category, ...lines] : lines;
}

function xTicksOf(chart, range, width) {
  if (!chart.categories?.length) return ticksOf(range, width / 44, chart.ofSteps);
  // Names that do not fit side by side take two rows in turn.
  const fits = width / chart.categories.length / 6;
  const staggered = chart.categories.some((name) => name.length > fits);
  const room = Math.max(3, Math.floor(staggered ? 1.9 * fits : fits));
  return chart.categories.map((name, i) => {
    const letters = [...name];
    return [
      i,
      letters.length > room ? `${letters.slice(0, room - 1).join("")}…` : name,
      staggered ? i % 2 : 0,
    ];
  });
}

/** The plot, and the maps from an x to its pixel and from a pointer's event to an x. */
function drawPlot(chart, width, height) {
  const xRange =
    chart.x_range ??
    rangeOf(
      chart.series.map((s) => s.x),
      0,
    );
  const heights = chart.series.flatMap((s) => [s.y, s.low ?? [], s.high ?? []]);
  const yRange = chart.y_range ?? rangeOf(heights, 0.08);
  const yTicks = ticksOf(yRange, height / 30);
  // A small KL or a narrow range takes more digits than the margin holds.
  const digits = Math.max(0, ...yTicks.map(([, text]) => text.length - 4));
  const left = (chart.y_label ? 48 : 36) + 7 * digits;
  const [right, top, bottom] = [width - 10, 8, height - 32];
  const X = (x) => left + ((x - xRange[0]) / (xRange[1] - xRange[0])) * (right - left);
  const Y = (y) =>
    bottom - ((clamp(y, ...yRange) - yRange[0]) / (yRange[1] - yRange[0])) * (bottom - top);
  const xTicks = xTicksOf(chart, xRange, right - left);
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": chart.title, class: "plot" },
    yTicks.map(([y, text]) => [
      svg("path", { d: `M${left},${Y(y)}H${right}`, class: "grid" }),
      svg("text", { x: left - 6, y: Y(y) + 3.5, "text-anchor": "end" }, text),
    ]),
    xTicks.map(([x, text, row = 0]) => svg("text", { x: X(x), y: bottom + 14 + 13 * row }, text)),
    svg("path", { d: `M${left},${bottom}H${right}`, class: "axis" }),
    svg("text", { x: (left + right) / 2, y: height - 3 }, !xTicks[1]?.[2] && chart.x_label),
    svg("text", { transform: `translate(10,${(top + bottom) / 2})rotate(-90)` }, chart.y_label),
    chart.series.map((series) => drawSeries(series, X, Y, chart.ofSteps)),
  );
  const xOf = (event) => {
    const box = plot.getBoundingClientRect();
    const share = (((event.clientX - box.left) * width) / box.width - left) / (right - left);
    return xRange[0] + clamp(share, 0, 0.9999) * (xRange[1] - xRange[0]);
  };
  return { plot, X, xOf, top, bottom };
}

/** Fills a grid with a figure for each chart, drawn at the width that the grid gives it. */
function drawCharts(grid, charts, height) {
  const figures = charts.map((chart) =>
    el("figure", {}, el("h3", {}, chart.title), legendOf(chart)),
  );
  refill(grid, figures);
  const width = Math.max(160, figures[0]?.firstChild.clientWidth ?? 0);
  return charts.map((chart, i) => {
    const drawn = drawPlot(chart, width, height);
    filled(figures[i], {}, [drawn.plot, chart.caption && el("figcaption", {}, chart.caption)]);
    drawn.plot.addEventListener("pointerleave", hideTipUnlessTouched);
    return drawn;
  });
}
