"""
The size of a report of 5,000 traces, and the time to make it and to open it in Chromium.

    python bench/report_size.py RUN

RUN's traces are repeated, as new problems, until there are enough.
"""

import dataclasses
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import stepdiv
from stepdiv.report import write_report

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import browser

TRACES = 5000


def seconds_to_open(chromium, path):
    """Until the figures, the list and the first trace are painted: by the clock, and of CPU."""
    with chromium.new_page() as page:
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#detail[data-trace]")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        wall = time.perf_counter() - start
        used = {x["name"]: x["value"] for x in session.send("Performance.getMetrics")["metrics"]}
        return wall, used["ProcessTime"]


def main(run):
    repeated = zip(range(TRACES), itertools.cycle(stepdiv.load(run)), strict=False)
    traces = [dataclasses.replace(trace, group=i) for i, trace in repeated]
    print(f"{len(traces)} traces of {statistics.mean(t.n_tokens for t in traces):.0f} tokens")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        path = Path(folder) / "report.html"
        for confidence in ("mean log-probability", None):
            start = time.process_time()
            write_report(traces, path, confidence=confidence)
            print(f"made in {time.process_time() - start:.0f} s of CPU, confidence={confidence}")
        with browser.launch(driver) as chromium:
            times = [seconds_to_open(chromium, path) for _ in range(5)]
        wall, cpu = map(statistics.median, zip(*times, strict=True))
        print(f"{path.stat().st_size / 1e6:.1f} MB; opens in {wall:.1f} s ({cpu:.1f} s of CPU)")


if __name__ == "__main__":
    main(*sys.argv[1:])
