// A reviewer's verdicts: giving them, showing them and downloading them.

/** Also takes in what other tabs have stored. The list may be filtered or sorted by verdicts. */
function refreshVerdicts() {
  loadVerdicts();
  applyQuery();
  drawVerdicts();
  saveEntry();
}

/** "" takes one back. Giving one twice changes nothing, so a double click is harmless. */
function giveVerdict(i, verdict) {
  if (i == null || !JUDGED) return;
  saveVerdicts([[DATA.ids[i], verdict]]);
  state.reading.marked.add(i);
  refreshVerdicts();
}

function copyEarlierVerdicts() {
  loadVerdicts();
  saveVerdicts(state.earlier);
  refreshVerdicts();
}

function verdictButtons(i) {
  const button = (value, text, title) => {
    const onclick = (event) => {
      giveVerdict(i, value);
      // After a click, Space is meant for the text.
      if (event.detail || !value) $("detail").focus({ preventScroll: true });
    };
    return el("button", { value, title, onclick }, text);
  };
  return el(
    "span",
    { id: "verdict", role: "group", "aria-label": "Your verdict" },
    el("small", {}, VERDICT),
    ["right", "wrong"].map((value) => button(value, `${MARKS[value]} ${value}`)),
    button("", "clear", "Take your verdict back"),
  );
}

const markedTraces = () => POSITIONS.filter(verdictOf);

function drawVerdicts() {
  const verdict = verdictOf(state.opened?.position);
  for (const button of all("#verdict button"))
    if (button.value) button.setAttribute("aria-pressed", button.value === verdict);
    else button.disabled = !verdict;
  const count = markedTraces().length;
  $("download").disabled = !count;
  $("download").textContent = `download ${count ? counted(count, "verdict") : "verdicts"}`;
  $("earlier").hidden = !state.earlier.size;
  $("earlier-count").textContent = counted(state.earlier.size, "verdict");
  $("unsaved").hidden = !state.unsaved.size;
  $("unsaved-count").textContent = counted(state.unsaved.size, "verdict");
}

/** Quoted, and with a leading ' where a spreadsheet would run it. */
function csvCell(value) {
  const text = String(value ?? "");
  const runs = /^[\s\x00-\x1f]*[=+@＝＋＠－-]/.test(text) && !Number.isFinite(Number(text));
  return `"${runs ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

function downloadVerdicts() {
  refreshVerdicts();
  const rows = markedTraces().map((i) => [
    DATA.ids[i],
    verdictOf(i),
    ...["problem", "sample", "answer"].map((name) => field(name, i)),
  ]);
  const lines = [["trace_id", "verdict", "group", "sample", "answer"], ...rows].map(
    (row) => `${row.map(csvCell)}\r\n`,
  );
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  el("a", { href, download: "verdicts.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  state.downloaded = true;
}

function setUpVerdicts() {
  $("download").hidden = !JUDGED;
  if (!JUDGED) return;
  $("download").onclick = $("download-unsaved").onclick = downloadVerdicts;
  $("copy-earlier").onclick = copyEarlierVerdicts;
  addEventListener("storage", (event) => {
    yieldTo(event);
    refreshVerdicts();
  });
  // A page that the browser has put to sleep hears of no change.
  addEventListener("pageshow", ({ persisted }) => persisted && refreshVerdicts());
  addEventListener("beforeunload", (event) => {
    if (state.unsaved.size && !state.downloaded) event.preventDefault();
  });
  loadVerdicts();
  saveVerdicts([]); // what a reload brought along, and the note of this file
  drawVerdicts();
}
