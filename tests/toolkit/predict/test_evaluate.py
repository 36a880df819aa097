"""`stepdiv.evaluate` and `stepdiv.to_pandas`, beside the commands that use them."""

import dataclasses
import json

import awkward
import numpy as np
import pandas
import pytest
from commands import run
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from solutions import labels, solutions

import stepdiv
from stepdiv import metrics


@pytest.fixture(autouse=True)
def quickly_in_a_scratch_folder(monkeypatch, tmp_path, few_draws):
    monkeypatch.chdir(tmp_path)


def test_a_response_that_is_cut_off_before_its_first_token_is_not_called_empty():
    nothing = [stepdiv.Trace(label=False, finish_reason=x) for x in ("length", "length", "eos")]
    with pytest.warns(UserWarning, match="left out 3 traces: 2 cut off, 1 empty"):
        stepdiv.evaluate([*solutions()[:40], *nothing], features=["numbers"], folds=2)


def test_evaluate_gives_what_the_command_prints():
    traces = solutions()[:40]
    stepdiv.save(traces, "run")
    with pytest.warns(UserWarning, match="left out 1 traces"):
        found = stepdiv.evaluate(
            [*traces, awkward.broken()], features=["numbers"], by="level", folds=2
        )
    right, shortness = labels(traces), [-trace.n_tokens for trace in traces]
    assert (found.traces, found.problems, found.right) == (40, 40, right.sum())
    assert found.scores["length"].auroc == metrics.auroc(right, shortness)
    interval = metrics.auroc_interval(right, shortness, range(40))
    assert found.scores["length"].auroc_interval == interval
    odd = found.by["level"]["1"].scores["length"]
    assert odd.auroc == metrics.auroc(right[1::2], shortness[1::2])
    assert f"{found.scores['logistic classifier'].auroc:.2f} (" in repr(found)

    command = "evaluate", "run", "--feature", "numbers", "--by", "level", "--folds", 2
    assert run(*command).strip() == str(found).strip()
    expected = json.loads(json.dumps(dataclasses.asdict(found)))
    assert run(*command, "--json") | {"divergences": {}} == expected


def test_a_constant_signal_is_calibrated_to_the_base_rate():
    traces = [stepdiv.from_completion({"tokens": ["7"], "logprobs": [-i]})[0] for i in range(40)]
    for i, trace in enumerate(traces):
        trace.group, trace.label = i, i % 4 > 0
    length = stepdiv.evaluate(traces, classifiers="logistic", folds=2).scores["length"]
    assert (length.f1, length.ece) == pytest.approx((6 / 7, 0), abs=1e-6)
    with pytest.raises(ValueError, match="needs logits, or a server's top_logprobs"):
        stepdiv.evaluate(traces, divergence_table=True)


def test_a_classifier_of_the_users_own():
    mine = make_pipeline(stepdiv.TraceFeatures("numbers"), LogisticRegression())
    assert stepdiv.evaluate(solutions(), classifiers={"mine": mine}).scores["mine"].auroc > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"risk": 2}, "risk must be"),
        ({"folds": 1}, "folds must be"),
        ({"by": "colour"}, "no trace has 'colour'"),
        ({"classifiers": "oracle"}, "must be one of"),
        ({"classifiers": {"length": None}}, "your own classifiers"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        stepdiv.evaluate(solutions()[:20], **options)


@pytest.mark.parametrize(
    ("by", "size"), [("trace", None), ("step", "n_steps"), ("token", "n_tokens")]
)
def test_to_pandas_gives_what_export_writes(by, size):
    traces = [awkward.awkward()["empty"], *solutions()[:3]]
    stepdiv.save(traces, "run")
    run("export", "run", "-o", "table.csv", "--by", by)
    table, written = stepdiv.to_pandas(traces, by), pandas.read_csv("table.csv")
    assert list(table) == list(written)
    assert table["group"].tolist() == [
        trace.group for trace in traces for _ in range(getattr(trace, size) if size else 1)
    ]
    for name in ("entropy", "margin"):
        np.testing.assert_allclose(table[name], written[name], rtol=1e-6)
    if size:
        own = table[table["trace"] == 2]["margin"]
        np.testing.assert_array_equal(own, getattr(traces[2], by + "s")["margin"])
    else:
        assert table["margin"][2] == traces[2].tokens["margin"].mean()


def test_to_pandas_of_nothing_and_by_nothing():
    assert list(stepdiv.to_pandas([], "step")) == ["group", "sample", "answer", "label"]
    with pytest.raises(ValueError, match='by must be "trace", "step" or "token"'):
        stepdiv.to_pandas([], "word")


def test_a_fold_with_no_wrong_step():
    traces = solutions(40)
    for i, trace in enumerate(traces):
        trace.meta["first_error"] = 0 if i == 0 else -1
    assert stepdiv.evaluate(traces, folds=2).scores["worst step's classifier"].missing == 0
