from dataclasses import replace

import browser
import pytest
from solutions import solutions

import stepdiv
from stepdiv.report import write_report


@pytest.fixture(scope="package")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not browser.PROGRAM:
        pytest.skip("no chromium on PATH, and STEPDIV_CHROMIUM is not set")
    with playwright.sync_playwright() as driver, browser.launch(driver) as launched:
        yield launched


@pytest.fixture(scope="package")
def run(tmp_path_factory):
    traces, path = solutions(), tmp_path_factory.mktemp("page") / "report.html"
    model = stepdiv.StepClassifier().fit(solutions(seed=1))
    for i, trace in enumerate(traces):
        trace.meta |= {"question": f"Question {i}?", "size": str(200 - i)}
    write_report(traces, path, confidence=model)
    return traces, model, path


@pytest.fixture(scope="package")
def long_traces(tmp_path_factory):
    """Two of 300 steps of many heights, doubtful in step 250. The second thinks for 120 steps."""

    def trace(name, thinks):
        tokens = ["<think>"] * thinks
        for step in range(300):
            tokens += ["</think>"] * (thinks and step == 120)
            tokens += ["Line", f" {step}", *[" and some more words"] * (step * 7 % 13), ".\n"]
        logprobs = [-9.0 if token == " 250" else -0.25 for token in tokens]
        (made,) = stepdiv.from_completion({"tokens": tokens, "logprobs": logprobs})
        return replace(made, group=name, meta={"question": f"The {name} question?"})

    path = tmp_path_factory.mktemp("long") / "report.html"
    write_report([trace("plain", False), trace("thinking", True)], path, confidence=[0.1, 0.2])
    return path
