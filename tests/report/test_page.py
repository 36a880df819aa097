"""The page, in a real browser."""

import copy
import re
from dataclasses import replace

import awkward
import compared
import numpy as np
import pytest
from browser import at_trace, go_to, listed, opened, reload, settle, texts, top_of
from solutions import labels, solutions

import stepdiv
from stepdiv import metrics
from stepdiv.report import write_report

SPELLED = awkward.MARKUP + r"\x1b[2J\x9b31m\u202e"


def test_sorting_searching_and_filtering(chromium, run):
    traces, model, path = run
    confidence, right = model.predict_proba(traces)[:, 1], labels(traces)
    order = np.argsort(confidence, kind="stable").tolist()
    with opened(chromium, path) as page:
        assert f"{metrics.auroc(right, confidence):.2f}" in texts(page, "#headlines b")
        assert page.locator("#figures svg.plot").count() == 8
        assert listed(page)[:9] == order[:9]
        page.click("#headings [value=confidence]")
        assert listed(page)[:9] == order[::-1][:9]
        page.select_option("#sort", "size")  # numbers held as text: "81" comes before "100"
        assert listed(page)[:3] == [119, 118, 117]

        page.click("#labels [value=right]")
        page.fill("#most", "0.9")
        page.select_option("#column", "level")
        page.fill("#value", "1")
        page.keyboard.press("Enter")
        kept = [i for i in range(119, 0, -2) if right[i] and confidence[i] <= 0.9]
        assert 0 < len(kept) < right[1::2].sum()
        assert listed(page)[:9] == kept[:9]
        assert page.text_content("#count").startswith(f"{len(kept)} of 120 traces")

        page.keyboard.press("Escape")
        page.keyboard.type('x/"QUESTION 11"')
        assert listed(page) == [*range(119, 109, -1), 11]
        page.keyboard.type(" nothing")
        assert "No trace matches" in page.text_content("#detail")


def test_a_trace_by_mouse_and_keys(chromium, run):
    traces, model, path = run
    first_errors = model.first_error(traces)
    with opened(chromium, path) as page:
        i, after = next(
            pair
            for pair in zip(listed(page), listed(page)[1:], strict=False)
            if traces[pair[0]].n_steps > 2
        )
        trace = traces[i]
        page.click(f"#trace-{i}")
        page.wait_for_selector(f"#detail[data-trace='{i}']")
        assert texts(page, "#steps .text") == trace.steps["text"]
        columns = [trace.steps["entropy"], trace.csd["js"], trace.sfc["js"]]
        step_confidence = float(texts(page, "#steps .meter")[3])
        assert step_confidence == pytest.approx(model.predict_steps([trace])[0][0], abs=5e-4)
        assert texts(page, "#steps .meter")[:3] == [f"{x[0]:.3f}" for x in columns]
        page.keyboard.press("s")
        assert texts(page, ".step.suspect.current .number") == [str(first_errors[i])]

        page.hover("[data-at='2']")
        assert f"entropy {trace.tokens['entropy'][2]:.2f}" in page.text_content("#tip")
        shades = page.eval_on_selector_all(
            "[data-at]", "all => all.map(x => parseFloat(x.style.getPropertyValue('--opacity')))"
        )
        np.testing.assert_allclose(shades, trace.tokens["entropy"].clip(0, 4) / 4 * 75, atol=0.6)

        page.keyboard.type("mj")
        page.wait_for_selector(f"#detail[data-trace='{after}']")
        assert "Hellinger" in page.text_content("#figures")
        page.keyboard.press("End")
        last = model.predict_proba(traces)[:, 1].argmax()
        page.wait_for_selector(f"#detail[data-trace='{last}']")
        assert page.is_visible(f"#trace-{last}")
        assert not page.locator(".step.suspect").count()


def test_text_stays_text_and_odd_traces_open(chromium, tmp_path):
    odd, text = awkward.awkward(), awkward.MARKUP + awkward.ESCAPES
    traces = [awkward.hostile(), *odd.values()]
    traces[1].meta = {"half a pair": "\ud83d", "large": 2**70, "unknown": float("nan")}
    write_report(traces, tmp_path / "odd.html", title=text, by=["level", text])
    # The page's own security policy is lifted, or it would hide a fault in the escaping.
    with opened(chromium, tmp_path / "odd.html", bypass_csp=True) as page:
        go_to(page, 0)
        page.select_option("#split", "1")
        page.select_option("#scalar", index=3)
        page.select_option("#sort", SPELLED)
        page.hover("#figures figure:nth-child(4) .plot")
        assert page.title() == page.text_content(".question") == SPELLED
        assert texts(page, "#steps .text") == [f"{SPELLED}\n", "=1+1"]
        assert texts(page, "#steps .meter")[3::4] == ["0.250", "–"]
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        assert "not a probability" in page.text_content("#account")
        assert "every labelled answer is wrong" in page.text_content("#notes")
        assert not {"ROC", "Reliability"} & set(texts(page, "h3"))

        shown = {}
        for i, (name, trace) in enumerate(odd.items(), 1):
            go_to(page, i)
            assert "".join(texts(page, "#steps .text")) == trace.text
            shown[name] = texts(page, "h2 .tag, #curves h3, [data-at]")
            assert "NaN" not in page.inner_html("#curves") + page.inner_html("#rows")
        assert "empty" in shown["bare"] and "cut off" in shown["empty"]
        assert "broken, cut off" in shown["broken"]
        assert "cut off, SFC missing" in shown["no sfc"]
        assert "SFC: to the last step" not in shown["no sfc"]
        assert {awkward.FAMILY, "e\u0301"} < set(shown["scripts"])
        assert texts(page, ".excluded") == list("2>>")
        go_to(page, 1 + list(odd).index("broken"))
        assert texts(page, ".suspect .broken") == ["b"]
        go_to(page, 1 + list(odd).index("scripts"))
        assert texts(page, "#steps .text:dir(rtl)") == [awkward.HEBREW]


def test_no_labels_and_no_traces(chromium, tmp_path):
    traces = solutions()[:20]
    for trace in traces:
        trace.label = None
    write_report(traces, tmp_path / "unlabelled.html")
    write_report([], tmp_path / "none.html")
    with opened(chromium, tmp_path / "unlabelled.html") as page:
        assert texts(page, "#figures h3")[3:] == ["Confidence by level", "Confidence"]
        assert listed(page)[0] == stepdiv.review(traces)[0].index
    with opened(chromium, tmp_path / "none.html") as page:
        assert page.text_content("#detail") == "This run has no traces."


@pytest.mark.slow
def test_5000_traces_and_one_of_2000_steps(chromium, tmp_path):
    some = solutions()
    traces = [copy.copy(some[i % len(some)]) for i in range(5000)]
    traces.append(long := stepdiv.join([awkward.track("word " * 5 + "\nand 12\n")] * 1000))
    write_report(traces, tmp_path / "large.html", confidence="mean entropy")
    with opened(chromium, tmp_path / "large.html") as page:
        assert len(listed(page)) < 40
        go_to(page, 5000)
        assert "".join(texts(page, "#steps .text")) == long.text
        go_to(page, 4999)
        assert texts(page, "#steps .text") == traces[4999].steps["text"]


def test_addresses_and_history(chromium, run):
    with opened(chromium, run[2]) as page:
        start, first, second = listed(page)[:3]
        for position in (first, second):
            page.click(f"#trace-{position}")
        page.keyboard.type("/“question 11?”")
        at_trace(page, 11)
        for move, position in (
            (page.go_back, second),
            (page.go_back, first),
            (page.go_back, start),
        ):
            move()
            at_trace(page, position)
            assert page.input_value("#search") == "" and listed(page)[0] == start
        for _ in range(3):
            page.go_forward()
        reload(page)
        at_trace(page, 11)
        assert listed(page) == [11] and page.input_value("#search") == "“question 11?”"
        go_to(page, 12)
        assert 0 <= top_of(page, "#detail h2") < 100
        for name in ("120", "abc"):
            page.evaluate(f"location.hash = '{name}'")
            page.wait_for_selector(f"text=There is no trace {name}")


def test_filters_are_added_once_and_cleared_at_once(chromium, run):
    with opened(chromium, run[2]) as page:
        for _ in range(2):
            page.fill("#value", "1")
            page.dblclick("#add")
        assert texts(page, ".chip") == ["level is 1 ×"]
        page.fill("#search", "question")
        page.click("#review")
        page.click("#clear")
        assert page.text_content("#count").startswith("120 of 120") and page.is_disabled("#clear")


@pytest.fixture(scope="module")
def from_a_log(tmp_path_factory):
    def trace(tokens, **more):
        (made,) = stepdiv.from_completion({"tokens": tokens, "logprobs": [-0.25] * len(tokens)})
        return replace(made, **more)

    gate = stepdiv.Gate("numbers and answer", risk=0.5)
    gate.fit([trace([f"{i}"], label=True) for i in range(9)])
    traces = [
        trace(["Line", " 1", "\n", "Line", " 2"], meta={"size": 1234.5}),
        *(
            trace(["<think>", "Hm\n", "</think>", answer], group="p", sample=i)
            for i, answer in enumerate("778")
        ),
        trace(['{"city": "', "Ro", "me", '"}'], finish_reason="length"),
    ]
    path = tmp_path_factory.mktemp("log") / "report.html"
    write_report(traces, path, confidence=gate)
    return traces, path


OVERLAPS = """rows => rows.flatMap(row => {
    const boxes = [...row.children].map(x => x.getBoundingClientRect()).filter(x => x.width);
    const meet = (a, b) => a.right > b.left + 1 && b.right > a.left + 1
        && a.bottom > b.top + 1 && b.bottom > a.top + 1;
    const spills = [...row.children].some(
        x => x.matches("label, .key") && x.scrollWidth > x.clientWidth + 1);
    const clashes = (a, i) => a.right > innerWidth || boxes.slice(0, i).some(b => meet(a, b));
    return spills || boxes.some(clashes) ? [row.outerHTML] : [];
})"""


def test_nothing_overlaps_on_a_phone_and_a_tap_shows_a_token(chromium, run):
    with opened(chromium, run[2], has_touch=True) as page:
        page.set_viewport_size({"width": 360, "height": 700})
        go_to(page, 3)
        settle(page)
        assert page.eval_on_selector_all(".controls, .row, .step, h2, .bar", OVERLAPS) == []
        page.tap("[data-at='2']")
        assert f"entropy {run[0][3].tokens['entropy'][2]:.2f}" in page.inner_text("#tip")
        assert page.is_visible("#tip")


def test_what_a_reviewer_sees_and_marks(chromium, from_a_log, tmp_path):
    traces, path = from_a_log
    with opened(chromium, path) as page:
        assert texts(page, "#headlines dd") == [
            *("5 answering 3 problems", "4 80% of the traces", "1 20% of the traces", "none "),
            "50% at most, with 95% confidence",
        ]
        go_to(page, 0)
        assert "1234.5" in texts(page, ".facts dd")
        assert not page.is_visible("#measure")  # these traces hold no divergence
        page.keyboard.type("mv")
        assert listed(page) == [4]  # it was cut off
        go_to(page, 3)
        assert page.text_content("#samples summary") == "majority vote: 7 (67%), 8 (33%)"
        assert not page.is_visible(".thinks") and texts(page, ".doubtful") == ["8"]
        page.keyboard.type("0lhh")
        assert page.is_visible(".thinks") and page.inner_text("#tip").startswith(
            '"Hm\\n"\nsurprisal 0.25'
        )
        page.keyboard.press("j")
        assert not page.is_visible("#tip")
        go_to(page, 1)
        page.click("#samples button >> nth=1")
        at_trace(page, 2)
        page.click("#verdict [value=right]")
        go_to(page, 4)
        assert texts(page, "#fields button > *") == ["city", "Rome", "0.61"]
        page.keyboard.type("1c")
        reload(page)
        assert sorted(texts(page, ".mark.yours")) == ["✓", "✗"]
        with page.expect_download() as download:
            page.click("text=download 2 verdicts")
        download.value.save_as(tmp_path / "verdicts.csv")
    labelled = stepdiv.read_labels(copy.deepcopy(traces), tmp_path / "verdicts.csv")
    assert [(t.answer, t.label) for t in labelled] == [("7", True), ("8", False)]


def test_a_comparison_of_plain_text(chromium, tmp_path):
    traces = compared.traces()
    figures, order = stepdiv.Comparison(traces), compared.by_falling_kl(traces)
    alternatives = compared.alternatives(traces[order[0]])
    write_report(traces, tmp_path / "page.html", by=["source", "position"])
    with opened(chromium, tmp_path / "page.html") as page:
        assert page.text_content("#models") == "rounded against whole"
        assert "KL(whole ‖ rounded)" in page.inner_text("body")
        assert texts(page, "#headlines dd") == [
            "{:.4g} {:.3g} to {:.3g}".format(figures.kl, *figures.kl_interval),
            f"{figures.same_top:.1%} of {figures.tokens:,} tokens",
            f"{figures.other_perplexity:.4g} against {figures.perplexity:.4g}",
        ]
        splits = [f"KL by {x}" for x in ("position", "token class", "source")]
        assert texts(page, "#overview figure h3") == splits
        page.hover("#kl-figures figure:nth-child(3) .plot", position={"x": 60, "y": 50})
        part = figures.split("source")[0]
        reading = "a\nmean KL: {:.3f} ({:.3f} to {:.3f})".format(part.kl, *part.kl_interval)
        assert page.inner_text("#tip").startswith(reading)

        page.keyboard.type("1vr")  # there is nothing to review or to mark
        words = "right|wrong|answer|label|confiden|review|verdict|suspect|problem|CSD|SFC"
        assert not re.findall(words, page.inner_text("body"))
        assert listed(page)[:9] == order[:9]
        trace = traces[order[0]]
        assert texts(page, "#steps .text") == trace.steps["text"]
        assert texts(page, "#steps .meter")[::2] == [f"{x:.3f}" for x in trace.steps["compare/kl"]]
        shades = page.eval_on_selector_all(
            "[data-at]", "all => all.map(x => parseFloat(x.style.getPropertyValue('--opacity')))"
        )
        kls, darkest = trace.tokens["compare/kl"], float(texts(page, ".key span")[-1][:-1])
        np.testing.assert_allclose(shades, (kls / darkest).clip(0, 1) * 75, atol=0.6)
        raised = page.eval_on_selector_all("span:has(> ruby)", "all => all.map(x => +x.dataset.at)")
        assert raised == [*alternatives] != []
        at, other = next((i, x) for i, x in alternatives.items() if x.isalnum())
        page.hover(f"[data-at='{at}']")
        assert f'would have written "{other}"' in page.inner_text("#tip")
        page.keyboard.press("d")
        assert f"KL {kls.max():.3f}" in page.inner_text("#tip")
        assert page.is_visible("rt >> nth=0")
        page.keyboard.press("o")
        assert not page.is_visible("rt >> nth=0")

        page.click("#headings [value=KL]")
        reload(page)
        assert listed(page)[:9] == order[::-1][:9]
        page.click("#worst button >> nth=4")
        _, position, step, text = figures.worst_steps[4]
        page.wait_for_selector(f"#detail[data-trace='{position}'] .current")
        assert texts(page, ".current .number, .current .text") == [str(step), text]


def test_a_comparison_with_broken_and_infinite_kls(chromium, tmp_path):
    traces = compared.odd_traces()
    traces[2].settings["other_model"] = traces[2].meta["source"] = compared.HOSTILE
    write_report(traces, tmp_path / "page.html", by="source")
    with opened(chromium, tmp_path / "page.html", bypass_csp=True) as page:
        assert texts(page, "#headlines dd")[0] == "NaN broken logits at 1 of the tokens"
        assert "Not drawn: 1 to 15 (∞), 16 to 63 (NaN)." in page.text_content("#kl-figures")
        assert "Nothing was compared in 1 of" in page.text_content("#about-kl")
        assert listed(page)[:3] == [3, 1, 2] and listed(page)[-1] == 0
        cells = texts(page, "#rows .meter")
        assert [*cells[:2], cells[-1]] == ["NaN", "∞", "–"]
        for position, cell, kind, at in ((3, "NaN", "broken", 16), (1, "∞", "infinite", 15)):
            go_to(page, position)
            assert texts(page, ".step.suspect .meter")[0] == cell
            page.keyboard.press("d")
            assert page.get_attribute(f".{kind}.chosen", "data-at") == str(at)
            assert f"KL {cell}" in page.inner_text("#tip")
            assert "NaN" not in page.inner_html("#curves") + page.inner_html("#kl-figures svg.plot")
        go_to(page, 2)
        assert page.get_attribute("rt", "data-other") == SPELLED
        assert SPELLED in page.text_content("#models")
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        go_to(page, 0)
        assert "token entropy" in page.text_content(".key")
        page.fill("#least", "1")
        assert listed(page) == [3, 1, 2]
        page.fill("#most", "1000")
        assert listed(page) == [2]


@pytest.mark.parametrize("labelled", [False, True])
def test_a_comparison_on_a_phone_with_and_without_labels(chromium, tmp_path, labelled):
    traces = compared.traces()[:8]
    for i, trace in enumerate(traces):
        trace.label = i % 2 == 0 if labelled else None
        trace.steps["thinking"][0] = True
    write_report(traces, tmp_path / "page.html")
    with opened(chromium, tmp_path / "page.html", has_touch=True) as page:
        page.set_viewport_size({"width": 360, "height": 700})
        settle(page)
        assert page.eval_on_selector_all(".controls, .row, .step, h2, .bar", OVERLAPS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        titles = texts(page, "#overview figure h3")
        assert titles[2] == "KL by thinking and answer"
        assert ("ROC" in titles) == page.is_visible("#verdict") == labelled
        assert listed(page) == compared.by_falling_kl(traces)
