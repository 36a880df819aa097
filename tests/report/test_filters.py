"""The list picks traces by what the page shows of them."""

import json
import types
from dataclasses import replace

import numpy as np
import pytest
from browser import PHONE, add_filter, at_trace, listed, opened, reload, texts
from solutions import logged, solutions

import stepdiv
from stepdiv.report import listing, write_report
from stepdiv.report.confidence_text import confidence_texts, threshold_text
from stepdiv.toolkit.files.questions import question_and_chat
from stepdiv.toolkit.predict.confidence import Confidence

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1 + 1?"},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": [{"type": "text", "text": "And 2 + 2?\nShow it."}]},
]


def number(text):
    return float(text.replace("−", "-"))


def test_numbers_are_filtered_as_they_are_shown(chromium, tmp_path):
    traces = solutions()[:8]
    confidence = [-1.0002, 1e-9, 2e-5, 3.1e-4, 0.004, 0.29996, 0.30004, 0.31]
    for trace, x in zip(traces, [0.1 + 0.2, np.float32(0.3), 0.31, -1, 0, 0, 0, 0], strict=True):
        trace.meta["x"] = x
    write_report(traces, tmp_path / "report.html", confidence=confidence)
    with opened(chromium, tmp_path / "report.html") as page:
        shown = ["−1.00", "1.00e−9", "2.00e−5", "3.10e−4", "0.00400", "0.300", "0.300", "0.310"]
        assert texts(page, "#rows .meter") == shown
        assert {"−1.00", "0.3"} < set(texts(page, ".facts dd"))
        for column, relation, value, kept in [
            ("x", "is", "0.3", [0, 1]),
            ("x", "≤", "−1", [3]),
            ("confidence", "is", "0.3", [5, 6]),
            ("confidence", "≥", "0,3", [5, 6, 7]),
            ("x", "≤", "1,000,000", [*range(8)]),
            ("confidence", "≥", "−1", [*range(8)]),
            ("confidence", "is", shown[2], [2]),
        ]:
            add_filter(page, column, relation, value)
            assert listed(page) == kept
            page.keyboard.press("x")
        for unread in ("abc", "1,000", ""):
            add_filter(page, "steps", "≥", unread)
            assert len(listed(page)) == 8 and not texts(page, ".chip")
            assert "a number" in page.eval_on_selector("#value", "x => x.validationMessage")
        for least, most, kept in (("0.3", "0,3", [5, 6]), ("−1", "-1", [0])):
            page.fill("#least", least)
            page.fill("#most", most)
            assert listed(page) == kept
        page.fill("#most", "one")
        assert page.get_attribute("#most", "aria-invalid") == "true"


@pytest.mark.parametrize("scale", [1, -1, 1e-7, 1234.5, 1e12])
@pytest.mark.parametrize("gap", [1e-2, 1e-6, 1e-14])
def test_the_written_threshold_parts_the_traces_as_the_gate_does(scale, gap):
    values = np.sort(scale * np.array([0.1, 0.6, 0.6 + gap, 0.9996]))
    for threshold in (*values, *np.nextafter(values, np.inf)):
        confidence = Confidence("", "", values, gate=types.SimpleNamespace(threshold_=threshold))
        written = np.array([*map(number, confidence_texts(confidence))])
        np.testing.assert_equal(written >= number(threshold_text(confidence)), values >= threshold)
        np.testing.assert_allclose(written, values, rtol=5e-3)


def test_confidences_that_lie_close_together_get_more_digits():
    close = Confidence("", "", np.array([0.99991, 0.99993, 0.99997, np.nan]))
    assert confidence_texts(close) == ["0.99991", "0.99993", "0.99997", None]
    assert confidence_texts(Confidence("", "", np.array([-1234.0, -7, 0]))) == ["−1234", "−7", "0"]


def test_responses_that_were_cut_off_do_not_use_up_a_list_to_review():
    traces = [stepdiv.Trace(), *solutions()[:59]]
    for trace in traces[30:]:
        trace.end("length")
    values = stepdiv.confidence(traces)
    expected = [0, *np.argsort(values)[:2]]
    assert listing.columns(traces, Confidence("", "", values))["toReview"] == expected
    with pytest.warns(UserWarning, match="cut off: 30"):
        assert [doubt.index for doubt in stepdiv.review(traces)] == expected
    assert len(stepdiv.review(traces, budget=1.0)) == 60


def test_a_gates_rejections_are_the_list_to_review(chromium, tmp_path):
    traces = solutions()
    gate = stepdiv.Gate("mean entropy", risk=0.3).fit(traces)
    for trace in traces:
        trace.group = f"a problem with a very long name, {trace.group}"
    accepted = int(gate.predict(traces).sum())
    assert 12 < accepted < 108
    write_report(traces, tmp_path / "report.html", confidence=gate)
    with opened(chromium, tmp_path / "report.html", **PHONE) as page:
        headlines = dict(zip(*(texts(page, f"#headlines {x}") for x in ("dt", "b")), strict=True))
        assert headlines["rejected"] == str(120 - accepted)
        page.click(f"text=to review ({120 - accepted})")
        assert page.text_content("#count").startswith(f"{120 - accepted} of 120")
        assert all(x.startswith("rejected") for x in texts(page, "#rows small"))
        assert page.locator("#rows small").first.bounding_box()["width"] > 60
        page.fill("#least", headlines["threshold"])
        assert listed(page) == []
        page.click("#review")
        assert page.text_content("#count").startswith(f"{accepted} of 120")


def test_the_open_trace_and_the_filters_stay(chromium, tmp_path):
    traces = [
        replace(stepdiv.from_completion(line)[0], group=line["id"], sample=line["sample"])
        for line in logged(2, samples=3)
    ]
    traces[0].meta = {"question": CHAT}
    write_report(traces, tmp_path / "report.html", confidence=[5, 4, 3, 2, 1, 0])
    with opened(chromium, tmp_path / "report.html", "#2") as page:
        add_filter(page, "sample", "is not", "0")
        page.click("#headings [value=confidence]")
        assert listed(page) == [1, 2, 4, 5] and "sample 2" in page.text_content("h2")
        page.click("#samples button >> nth=0")
        at_trace(page, 0)
        page.click("#reverse")
        reload(page)
        at_trace(page, 0)
        assert listed(page) == [5, 4, 2, 1] and "not among them" in page.text_content("#count")
        assert page.text_content(".question") == "And 2 + 2?\nShow it."
        page.keyboard.press("k")
        at_trace(page, 1)
        page.keyboard.type("x/brief\n")
        at_trace(page, 0)
        assert texts(page, "#rows .row > div > div") == ["And 2 + 2?\nShow it."]
        assert page.is_visible("text=system: Be brief.")


IMAGE = {"type": "image_url", "image_url": {"url": "cat.png"}}
TEMPLATED = "system\nBe brief.\nuser\nWhy?\nassistant\n"


@pytest.mark.parametrize(
    ("given", "question"),
    [
        ({"meta": {"question": CHAT}}, "And 2 + 2?\nShow it."),
        ({"meta": {"question": json.dumps(CHAT[:3])}}, "What is 1 + 1?"),
        ({"meta": {"question": [{"from": "human", "value": "Why?"}]}}, "Why?"),
        ({"meta": {"question": [{"role": "user", "content": [{"text": "Who?"}, IMAGE]}]}}, "Who?["),
        ({"meta": {"question": '[{"role": "us'}}, '[{"role": "us'),
        ({"meta": {"question": "user: as it stands"}, "prompt": "Be brief."}, "user: as it stands"),
        ({"prompt": "system: Be brief.\nuser: Why?\nassistant: [1]\ntool: 4\n"}, "Why?"),
        ({"prompt": TEMPLATED, "settings": {"question_start": TEMPLATED.index("Why")}}, "Why?"),
        ({"prompt": "Why?"}, "Why?"),
    ],
)
def test_the_question_of_a_chat_is_its_last_user_turn(given, question):
    found = question_and_chat(stepdiv.Trace(**given))[0]
    assert found == question or (question.endswith("[") and found.startswith(question))
