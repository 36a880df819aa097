import numpy as np
import pytest
import toy
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from solutions import labels, oddities, solutions

from stepdiv import TraceFeatures
from stepdiv.core.trace import storage


def test_a_pipeline_cross_validates_with_the_shortest_traces_among_others():
    traces = solutions()
    pipeline = make_pipeline(TraceFeatures(), StandardScaler(), LogisticRegression())
    y = [*labels(traces), True, False]
    scores = cross_val_score(
        pipeline, traces + oddities()[1:], y, scoring="roc_auc", error_score="raise"
    )
    assert scores.mean() > 0.9


def test_undefined_values_take_the_median_of_fit():
    traces = [trace for trace in solutions() if trace.n_steps > 1]
    features = TraceFeatures(["csd"]).set_output(transform="pandas").fit(traces)
    table = features.transform(oddities()[1:])
    expected = np.median([trace.csd["js"].max() for trace in traces])
    assert table["csd/js_max"].tolist() == pytest.approx([expected] * 2)


def test_values_worked_out_by_hand():
    trace = toy.track(toy.encode("3+4=17\n17"))
    trace.prompt, trace.finish_reason = "Add 3 and 4.", "stop"
    features = TraceFeatures(["numbers", "results"])
    row = dict(zip(features.fit([trace]).names_, features.transform([trace])[0], strict=True))
    entropy, certainty = trace.tokens["entropy"], trace.tokens["self_certainty"]
    digits = entropy[[0, 2, 4, 5, 7, 8]]
    assert row["numbers/entropy_log_sum"] == pytest.approx(np.log(0.02 + digits.sum()))
    assert (row["results/log_new"], row["results/final_is_given"]) == (np.log(2), 0)
    assert row["results/new_self_certainty_min"] == certainty[4:6].min()
    assert row["results/final_self_certainty_min"] == certainty[[4, 5, 7, 8]].min()


def test_no_feature_reads_a_label_or_meta():
    traces = solutions()
    before = TraceFeatures().fit_transform(traces)
    for trace in traces:
        trace.label = trace.meta = trace.answer = None
    np.testing.assert_array_equal(TraceFeatures().fit_transform(traces), before)


def test_groups_follow_the_signals():
    traces = solutions()
    fitted = TraceFeatures().fit(traces)
    assert {"sfc", "focused", "answer"} & set(fitted.groups_) == {"sfc"}
    traces[3].sfc = {}
    assert "sfc" not in TraceFeatures().fit(traces).groups_
    with pytest.raises(ValueError, match=r"trace 3 lacks the signal 'sfc'.*sfc=True"):
        fitted.transform(traces)


@pytest.mark.parametrize("lacking", [0, 60, -1])
def test_batches_give_one_table_wherever_a_signal_is_missing(lacking, monkeypatch):
    traces = solutions()
    traces[lacking].sfc = {}
    whole = TraceFeatures().fit(traces)
    expected = whole.transform(traces)
    monkeypatch.setattr(storage, "_BATCH", 1000)
    in_parts = TraceFeatures()
    np.testing.assert_allclose(in_parts.fit_transform(iter(traces)), expected, atol=1e-12)
    assert in_parts.names_ == whole.names_ and "sfc" not in in_parts.groups_


@pytest.mark.parametrize(
    ("groups", "x", "message"),
    [
        (["entropi"], None, "groups must be some of"),
        (["text"], None, "one number for each"),
        ([], None, "groups must be some of"),
        (None, [], "at least one"),
        (None, [1], r"X\[0\]"),
    ],
)
def test_wrong_input(groups, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TraceFeatures(groups).fit(solutions() if x is None else x)
