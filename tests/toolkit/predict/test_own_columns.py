"""Columns that the user adds to traces work wherever the built-in ones do."""

import csv
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import toy
from commands import run
from solutions import solutions

import stepdiv
from stepdiv import metrics, plot
from stepdiv.toolkit.predict.evaluation import evaluate
from stepdiv.toolkit.predict.registry import make_classifier


def marked(column, seed=0):
    """The labels are drawn anew, so that only this column tells them."""
    traces, random = solutions()[:40], np.random.default_rng(seed)
    for trace in traces:
        trace.label, trace.meta = bool(random.random() < 0.5), {}
        trace.steps[column] = 0.2 + 0.5 * trace.label + 0.1 * random.random(trace.n_steps)
    return traces


@pytest.mark.parametrize(
    ("name", "column", "features"),
    [(name, "confidence/mine", None) for name in ("logistic", "mlp", "steps")]
    + [(name, "mine", ["mine"]) for name in ("logistic", "steps")],
)
def test_every_kind_of_classifier_learns_from_it(name, column, features):
    fitted, unseen = make_classifier(name, features).fit(marked(column)), marked(column, 1)
    assert metrics.auroc([t.label for t in unseen], fitted.decision_function(unseen)) > 0.9
    with pytest.raises(ValueError, match=f"trace 0 lacks the .*{column}"):
        fitted.predict(solutions())
    unseen[0].steps[column] = [0.5] * 9
    with pytest.raises(ValueError, match="one number for each"):
        fitted.predict(unseen)


def test_features_keep_the_columns_of_fit():
    traces = marked("confidence/mine")
    fitted = stepdiv.TraceFeatures(["confidence/mine", "varentropy"]).fit(traces)
    own, built_in = traces[0].steps["confidence/mine"], traces[0].steps["varentropy"]
    expected = [
        own.min(),
        own.mean(),
        built_in.mean(),
        built_in.min(),
        built_in.max(),
        built_in[-1],
    ]
    for trace in traces:
        trace.steps["whole_confidence/mine"] = np.ones(trace.n_steps)
    np.testing.assert_allclose(fitted.transform(traces)[0], expected, rtol=1e-6)
    assert "confidence/mine/whole_first" in fitted.fit(traces).names_
    with pytest.raises(ValueError, match="confidence/mine/whole_first"):
        fitted.transform(marked("confidence/mine"))


@pytest.mark.parametrize("name", ["mine", "numbers"])
def test_an_extra_statistic_goes_from_the_tracker_to_features_files_and_the_report(name, tmp_path):
    """It is the first logit, which alone tells the labels. "numbers" is also a feature group."""
    ids, traces = toy.encode("a\nb", "<eos>"), []
    for i in range(8):
        logits = toy.logits_for(ids)
        logits[:, 0] = -50 - i % 2
        traces.append(toy.track(ids, logits=logits, extra_stats={name: lambda z: z[:, 0]}))
        traces[-1].group, traces[-1].label = i, i % 2 == 0
    stepdiv.save(traces, path := tmp_path / "run")
    table = stepdiv.TraceFeatures().set_output(transform="pandas").fit_transform(traces)
    assert table.filter(like=f"{name}/step_mean").squeeze().tolist() == [-50, -51] * 4
    for classifier in (stepdiv.CorrectnessClassifier(), stepdiv.StepClassifier()):
        assert classifier.fit(traces).predict(traces).tolist() == [True, False] * 4
    for by in ("trace", "step", "token"):
        run("export", path, "-o", tmp_path / "t.csv", "--by", by)
        assert next(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))[name] == "-50.0"
    assert re.search(rf"(?s){name}.*-50\.000", run("show", path))
    run("report", path, "-o", tmp_path / "r.html")
    page = re.search(r"application/json[^>]*>(.*?)</script>", (tmp_path / "r.html").read_text())
    right, wrong = json.loads(page[1])["trajectories"][name]["series"]
    assert (right["y"], wrong["y"]) == ([-50] * 10, [-51] * 10)

    fitted = stepdiv.CorrectnessClassifier(groups="tokens").fit(traces)
    with warnings.catch_warnings(action="error"):  # it does not use the statistic
        fitted.predict([toy.track(ids)])


def test_the_commands_and_the_report_take_it(tmp_path, monkeypatch, few_draws):
    monkeypatch.chdir(tmp_path)
    stepdiv.save(traces := marked("confidence/mine"), "run")
    scores = run("evaluate", "run", "--feature", "confidence/mine", "--folds", 2, "--json")[
        "scores"
    ]
    assert scores["mine, worst step"]["auroc"] == scores["logistic classifier"]["auroc"] == 1
    run("fit", "run", "-o", "fitted", "--feature", "confidence/mine")
    rows = run("predict", "run", "--classifier-file", "fitted", "--json")
    assert [row["probability"] > 0.5 for row in rows] == [trace.label for trace in traces]
    found = plot.confidence_of(traces, "mine")
    assert found.values.tolist() == [trace.steps["confidence/mine"].min() for trace in traces]
    assert not found.is_probability


def with_a_copy_of_js(count):
    traces = solutions(count)
    for trace in traces:
        trace.csd["mine"], trace.sfc["mine"] = trace.csd["js"], trace.sfc["js"]
    return traces


def test_a_divergence_of_ones_own_is_treated_like_the_six(tmp_path, monkeypatch, few_draws):
    monkeypatch.setattr(evaluate, "MEASURES", ())  # the table is then of "mine" alone
    traces = with_a_copy_of_js(40)
    mine, js = (stepdiv.TraceFeatures([x]).fit_transform(traces) for x in ("csd/mine", "csd/js"))
    np.testing.assert_array_equal(mine, js)
    evaluation = stepdiv.evaluate(traces, classifiers=["logistic"], folds=2, divergence_table=True)
    assert "sfc/mine" in str(evaluation)
    stepdiv.report.write_report(traces, tmp_path / "page.html", confidence="length")
    assert '"mine":"mine"' in (tmp_path / "page.html").read_text("utf-8").replace(" ", "")


def test_features_of_such_a_divergence_that_release_0_1_0_stored():
    traces = [trace for trace in with_a_copy_of_js(9) if trace.n_steps > 1]
    features = stepdiv.load_estimator(Path(__file__).parent / "files" / "mine-v1.safetensors")
    expected = [[x.mean(), x.min(), x.max(), x[-1]] for x in (t.csd["js"] for t in traces)]
    np.testing.assert_allclose(features.transform(traces), expected, 1e-6)
