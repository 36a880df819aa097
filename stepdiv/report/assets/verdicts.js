// A reviewer's verdicts. They stay in this browser, under each trace's id, until they are downloaded.

const KEY = "stepdiv verdict ";
const verdicts = DATA.ids.map((id) => (JUDGED ? stored(() => localStorage.getItem(KEY + id)) : null));

let unsaved = false;

/** A browser may refuse storage to a file. The verdicts then last as long as the page. */
function stored(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/** Giving the same verdict again takes it back. */
function giveVerdict(verdict) {
  if (chosen == null || !JUDGED) return;
  const [key, now] = [KEY + DATA.ids[chosen], verdicts[chosen] === verdict ? null : verdict];
  verdicts[chosen] = now;
  stored(() => (now ? localStorage.setItem(key, now) : localStorage.removeItem(key)));
  unsaved ||= stored(() => localStorage.getItem(key)) !== now;
  drawVerdicts();
  drawRows();
}

function verdictButtons() {
  const button = (value) =>
    el("button", { value, onclick: () => giveVerdict(value) }, `${MARKS[value]} ${value}`);
  const group = { id: "verdict", role: "group", "aria-label": "Your verdict" };
  return el("span", group, el("small", {}, "your verdict"), ["right", "wrong"].map(button));
}

function drawVerdicts() {
  for (const button of $("verdict")?.querySelectorAll("button") ?? [])
    button.setAttribute("aria-pressed", button.value === verdicts[chosen]);
  const count = verdicts.filter(Boolean).length;
  $("download").hidden = !count;
  $("download").textContent =
    `download ${counted(count, "verdict")}${unsaved ? " (not saved)" : ""}`;
}

/** Quoted, and with a leading ' where a spreadsheet would run it. */
function csvCell(value) {
  const text = String(value ?? "");
  const runs = /^[\s\x00-\x1f]*[=+@＝＋＠－-]/.test(text) && Number.isNaN(numberOf(text));
  return `"${runs ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function downloadVerdicts() {
  const rows = verdicts.flatMap((verdict, i) =>
    verdict
      ? [[DATA.ids[i], verdict, ...["problem", "sample", "answer"].map((x) => field(x, i))]]
      : [],
  );
  const lines = [["trace_id", "verdict", "group", "sample", "answer"], ...rows].map(
    (row) => `${row.map(csvCell)}\r\n`,
  );
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  el("a", { href, download: "verdicts.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

if (JUDGED) COLUMNS.set("your verdict", verdicts);
