"""A comparison's run in the commands that show, export and fit."""

import io
import re

import compared
import numpy as np
import pandas
import pytest
from commands import run
from rich.console import Console
from solutions import solutions

import stepdiv
from stepdiv.cli import terminal
from stepdiv.core.trace import storage

COLUMNS = [f"compare/{x}" for x in ("kl", "reverse_kl", "js", "hellinger", "logprob", "same_top")]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal.out, "_width", 400)


def positions(text):
    return [int(x) for x in re.findall(r"^Trace (\d+)", text, re.M)]


def test_show_begins_with_the_highest_kl_of_any_batch(monkeypatch):
    monkeypatch.setattr(storage, "_BATCH", 500)
    stepdiv.save(traces := compared.traces(), "run")
    text, order = run("show", "run", "--limit", 4), compared.by_falling_kl(traces)
    assert positions(text) == order[:4]
    assert "rounded against whole" in text
    assert not re.search("answer|graded|score|Problem", text)
    worst = traces[order[0]]
    assert f"mean KL {compared.mean_kl(worst):.3f}" in text
    assert all(f"{kl:.3f}" in text for kl in worst.steps["compare/kl"])
    assert positions(run("show", "run", "--problem", 120)) == [20]
    first = run("show", "run", "--json")[0]
    assert first["trace"] == order[0]
    assert first["comparison"]["kl"] == pytest.approx(compared.mean_kl(worst))


def test_show_puts_the_broken_first_and_keeps_text_as_text():
    traces = compared.odd_traces()
    traces[4].label = False
    stepdiv.save(traces, "run")
    text = run("show", "run")
    assert positions(text)[:3] == [3, 1, 2] and positions(text)[-1] == 0
    assert "mean KL NaN (broken logits at 1 of" in text and "mean KL inf" in text
    assert "A[-></script>" in text and "[bold]" in text and not set(text) & set("\x1b\x9b\u202e")
    assert text.count("wrong") == 1


def test_a_terminal_shades_a_token_by_its_kl(monkeypatch):
    screen = Console(file=io.StringIO(), color_system="truecolor", width=400, no_color=False)
    monkeypatch.setattr(terminal, "out", screen)
    terminal.print_steps(compared.plant(compared.traces()[7], 4, 100), 100)
    assert re.findall(r"48;2;([\d;]+)m(.)", screen.file.getvalue()) == [("230;159;0", "7")]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_columns_export(suffix):
    traces = compared.odd_traces()[1:]
    compared.plant(traces[0], 0, 1, "=1+1")
    stepdiv.save(traces, "run")
    tables = {}
    for by in ("trace", "step", "token"):
        run("export", "run", "-o", f"{by}.{suffix}", "--by", by)
        tables[by] = getattr(pandas, f"read_{suffix}")(f"{by}.{suffix}")
        for name in COLUMNS:
            parts = {
                "trace": [[t.tokens[name].mean()] for t in traces],
                "step": [t.steps[name] for t in traces],
                "token": [t.tokens[name] for t in traces],
            }
            for table in (tables[by], stepdiv.to_pandas(traces, by)):
                np.testing.assert_allclose(table[name], np.concatenate(parts[by]), rtol=1e-5)
    assert tables["token"]["compare/top_token"][0] == ("'=1+1" if suffix == "csv" else "=1+1")


def labelled():
    """The KL alone tells that an answer is wrong."""
    traces = compared.traces()
    for i, trace in enumerate(traces):
        trace.label = i % 2 == 0
        compared.plant(trace, 1, 0 if trace.label else 20 + i)
    return traces


@pytest.mark.parametrize("kind", ["logistic", "steps"])
def test_the_columns_are_features_by_default_and_by_name(kind):
    stepdiv.save(traces := labelled(), "run")
    run("fit", "run", "-o", "usual", "--classifier", kind)
    run("fit", "run", "-o", "named", "--classifier", kind, "--feature", "compare/kl")
    for name in ("usual", "named"):
        classifier = stepdiv.load_estimator(name)
        assert "compare" in classifier.signals_
        confidence = stepdiv.confidence(traces, classifier)
        assert confidence[::2].min() > confidence[1::2].max()
    classifier.check_settings = False
    with pytest.raises(ValueError, match=r"make it with stepdiv\.compare"):
        stepdiv.confidence(solutions()[:2], classifier)


def test_a_classifier_fitted_without_the_columns_ignores_them():
    traces, without = labelled(), labelled()
    for trace in without:
        trace.steps = {x: trace.steps[x] for x in trace.steps if x not in COLUMNS}
    stepdiv.save_estimator(stepdiv.CorrectnessClassifier().fit(without), "before")
    classifier = stepdiv.load_estimator("before")
    np.testing.assert_equal(classifier.predict_proba(traces), classifier.predict_proba(without))


def test_the_kl_is_a_signal_and_a_broken_one_gives_no_confidence():
    traces = labelled()
    expected = [-compared.mean_kl(trace) for trace in traces]
    np.testing.assert_allclose(stepdiv.confidence(traces, "mean KL"), expected, rtol=1e-5)
    scores = stepdiv.evaluate(traces, features=["compare/kl"], folds=2).scores
    assert scores["worst step's KL"].auroc == scores["logistic classifier"].auroc == 1
    classifier = stepdiv.CorrectnessClassifier(groups="compare/kl").fit(traces)
    odd = [
        compared.plant(trace, 0, kl) for trace, kl in zip(traces, (np.nan, np.inf, 0), strict=False)
    ]
    assert np.isnan(stepdiv.confidence(odd, classifier)).tolist() == [True, True, False]


def test_the_other_model_matters_only_to_a_classifier_of_the_columns():
    traces = labelled()
    plain, of_kl = (
        stepdiv.CorrectnessClassifier(groups=x).fit(traces) for x in ("length", "compare/kl")
    )
    traces[0].settings["other_model"] = "another"
    assert np.isfinite(stepdiv.confidence(traces, plain)).all()
    with pytest.raises(ValueError, match="other_model is 'another'"):
        stepdiv.confidence(traces, of_kl)
