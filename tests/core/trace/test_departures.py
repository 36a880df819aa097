"""A compared trace, printed and in a notebook."""

from xml.etree import ElementTree

import awkward
import compared
import numpy as np
import pytest
import tiny
import toy

import stepdiv
from stepdiv.core.trace import departures, pieces_of


def shown(trace):
    return ElementTree.fromstring(trace._repr_html_().replace("&nbsp;", " "))


def test_printing_gives_each_steps_kl_and_its_highest_tokens():
    trace = compared.plant(compared.traces()[2], 4, 9.5, "7\n")
    heading, columns, first, tokens, *_ = str(trace).splitlines()
    assert f"mean KL {compared.mean_kl(trace):.3f}" in heading and "answer" not in heading
    assert columns.split() == ["step", "KL", "same", "top", "entropy", "text"]
    assert first.split()[1] == f"{trace.steps['compare/kl'][0]:.3f}"
    assert tokens.strip().startswith(r"'2' -> '7\n' (KL 9.500), ")
    assert trace.summary()["mean_kl"] == pytest.approx(compared.mean_kl(trace))
    trace.label = True
    assert "answer='6'" in str(trace)


def test_a_notebook_shades_by_kl_and_raises_the_other_token():
    trace = compared.traces()[5]
    page, kls = shown(trace), trace.tokens["compare/kl"]
    spans = page.findall(".//td/span")
    opacities = [int(span.get("style")[-2:], 16) / 255 for span in spans]
    darkest = float(page.findall(".//small/span")[-1].text)
    assert np.percentile(kls, 90) < darkest < 3 * kls.max()
    np.testing.assert_allclose(opacities, 0.75 * (kls / darkest).clip(0, 1), atol=0.003)
    assert len(page.findall(".//td/sup")) == len(compared.alternatives(trace)) > 0
    marked = [row.find("td/b") is not None for row in page.findall(".//tr")[1:]]
    assert marked.index(True) == trace.steps["compare/kl"].argmax()


def test_what_is_not_finite_says_so_and_text_stays_text():
    _, infinite, hostile, broken, *_ = compared.odd_traces()
    for trace, word, title in ((infinite, "inf", "KL inf"), (broken, "NaN", "broken")):
        assert f"mean KL {word}" in str(trace) and f"(KL {word})" in str(trace)
        row = shown(trace).findall(".//tr")[2]
        assert ["".join(cell.itertext()) for cell in row[:2]] == ["▶ 1", word]
        assert title in [span.get("title") for span in row.iter("span")]
    assert shown(hostile).find(".//td/sup").text == awkward.MARKUP + r"\x1b[2J\x9b31m\u202e"
    assert not set(str(hostile)) & set("\x1b\x9b\u202e")


def test_split_characters_excluded_tokens_and_equal_models():
    model, responses = tiny.model(), ["a🇳🇴<<b>>", "<<c>>", ""]
    trace, excluded, empty = stepdiv.compare(
        model, model, toy.tokenizer(), [[1]] * 3, responses, exclude=["<<", ">>"]
    ).traces
    assert departures.darkest_kl([trace]) == 0.01  # so that rounding errors are not painted
    for at, other in ((0, "a"), (3, "first"), (5, "second"), (12, "excluded")):
        compared.plant(trace, at, at, other)
    pieces = pieces_of(trace)
    assert pieces.shade[1] == 5 and pieces.others == {0: "a", 1: "first"}
    assert [pieces.instead(i) for i in range(3)] == [None, "first", None]
    assert "excluded" not in str(trace)
    excluded.tokens["included"][:] = False
    for nothing in (excluded, empty):
        assert "KL" not in str(nothing) + nothing._repr_html_()


@pytest.mark.parametrize(
    ("kl", "text"), [(0, "0.000"), (3.1e-6, "3.1e-06"), (0.00234, "0.0023"), (1.5, "1.500")]
)
def test_a_small_kl_is_not_shown_as_zero(kl, text):
    assert departures.kl_text(kl) == text


def test_the_end_token_is_named():
    (trace,) = stepdiv.compare(
        tiny.model(), tiny.model(seed=1), toy.tokenizer(), ["1+1"], [toy.encode("a", "<eos>")]
    ).traces
    compared.plant(trace, 1, 50, "b")
    assert "the end -> 'b' (KL 50.000)" in str(trace)
