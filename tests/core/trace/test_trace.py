import dataclasses
import json
from xml.etree import ElementTree

import awkward
import numpy as np
import pytest
import toy
from servers import chat_reply

import stepdiv
from stepdiv.core.trace import notebook
from stepdiv.core.trace.pieces import pieces_of


def test_printing():
    trace = toy.track(toy.encode("one\x1b[2J\ntwo<eos>"))
    assert (
        repr(trace)
        == "<Trace: 12 tokens, 2 steps, finish_reason='stop', answer='2', \"one\\x1b[2J two\">"
    )
    first, last = str(trace).splitlines()[2:4]
    numbers = [
        trace.steps["entropy"],
        trace.steps["self_certainty"],
        trace.csd["js"],
        trace.sfc["js"],
    ]
    assert first.split() == ["0", *(f"{values[0]:.3f}" for values in numbers), "one\\x1b[2J"]
    assert last.split()[-3:] == ["-", "-", "two"]
    assert str(stepdiv.Trace()).startswith("Trace: 0 tokens, 0 steps")


def replied(*pairs, **fields):
    tokens, probabilities = zip(*pairs, strict=True)
    reply = {"tokens": tokens, "logprobs": np.log(probabilities).tolist()}
    return dataclasses.replace(stepdiv.from_completion(json.dumps(reply))[0], **fields)


@pytest.mark.parametrize(
    ("chance", "fields", "verdict"),
    [
        (0.3, {}, "It answers 12. The model was least sure of '7' in step 1, with a"),
        (0.3, {}, "probability of 30%."),
        (0.001, {}, "probability of under 1%."),
        (0.999, {}, "probability of over 99%."),
        (0.3, {"label": False}, "It answers 12, which is wrong."),
        (0.3, {"answer": None}, "It states no answer."),
        (0.3, {"finish_reason": "length"}, "It was cut off, so it cannot be judged."),
    ],
)
def test_a_trace_gives_its_verdict(chance, fields, verdict):
    trace = replied(("Well\n", 0.0001), ("7", chance), (" more is", 1), (" 12", 1), **fields)
    assert verdict in " ".join(str(trace).split())
    assert verdict in "".join(shown(trace).itertext())


def test_every_printed_column_is_in_the_legend():
    own = {"extra_stats": {"peak": lambda x: x.amax(-1)}}
    own["extra_divergences"] = {"tv": lambda p, q: (p - q).abs().sum(-1)}
    exact = awkward.track("a\nb", **own)
    exact.steps["confidence/judge"] = np.array([0.5, 0.5])
    (served,) = stepdiv.from_completion(chat_reply(["a\n", "b"]))
    for trace, count in ((exact, 7), (served, 3)):
        lines = str(trace).splitlines()
        legend = dict(line.strip().split(": ") for line in lines[-count:])
        assert lines[1].split() == ["step", *" ".join(legend).split(), "text"]
        assert all(f"{x}: {legend[x]}." in "".join(shown(trace).itertext()) for x in legend)


def test_odd_traces_print():
    verdicts = {name: str(trace).split("Verdict: ")[1] for name, trace in awkward.awkward().items()}
    assert verdicts["bare"] == "It states no answer."
    assert verdicts["broken"].startswith("Some of its logits were broken")
    assert not set(str(awkward.hostile())) & set("\x1b\x9b\u202e")


def test_tables():
    trace = toy.track(toy.encode("a\nb\nc"))
    trace.steps["hidden"] = np.zeros((3, 4))
    steps, tokens = trace.to_pandas(), trace.to_pandas("token")
    assert steps["text"].tolist() == ["a\n", "b\n", "c"]
    np.testing.assert_equal(steps["sfc/kl"].to_numpy(), [*trace.sfc["kl"], np.nan])
    assert tokens["step"].tolist() == [0, 0, 1, 1, 2]
    assert tokens["token_id"].tolist() == toy.encode("a\nb\nc")


def shown(trace):
    return ElementTree.fromstring(trace._repr_html_().replace("&nbsp;", " "))


def test_a_notebook_shows_text_as_text():
    trace = awkward.hostile()
    page = shown(trace)
    assert {x.tag for x in page.iter()} == {"div", "b", "table", "tr", "th", "td", "span", "small"}
    _, first, last = (["".join(cell.itertext()) for cell in row] for row in page.iter("tr"))
    assert first[-2:] == ["0.250", awkward.MARKUP + "\\x1b[2J\\x9b31m\\u202e\n"]
    assert last[-4:] == ["-", "-", "-", "=1+1"]
    assert "▶" in (first, last)[trace.steps["entropy"].argmax()][0]
    assert page.find(".//span").get("title") == f"entropy {trace.tokens['entropy'][0]:.2f}"


def test_a_notebook_shows_odd_traces_and_the_start_of_long_ones(monkeypatch):
    for trace in awkward.awkward().values():
        cells = shown(trace).findall(".//td[@dir]")
        assert "".join(x for cell in cells for x in cell.itertext()).rstrip("∎") == trace.text
    monkeypatch.setattr(notebook, "MOST_PIECES", 3)
    assert "5 more tokens" in awkward.track("a\nb\nc\nd\n")._repr_html_()


def test_a_character_split_over_tokens_is_shaded_as_one():
    trace = awkward.track(f"a{awkward.FAMILY}🇳🇴e\u0301<eos>")
    pieces = pieces_of(trace)
    assert pieces.text == ["a", awkward.FAMILY, "🇳🇴", "e\u0301", ""]
    assert pieces.tokens == [1, 18, 8, 3, 1]
    assert pieces.shade[1] == trace.tokens["entropy"][1:19].max()
    assert pieces.logprob[1] == pytest.approx(trace.tokens["logprob"][1:19].sum())
