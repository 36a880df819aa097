"""The figures' numbers, as `stepdiv.plot` draws them."""

import sys

import awkward
import compared
import numpy as np
import pytest
import real
import torch
import toy
from matplotlib.figure import Figure
from scipy import stats
from solutions import labels, solutions

import stepdiv
from stepdiv import metrics, plot
from stepdiv.core.ops.layout import MEASURES
from stepdiv.report import confidence_charts, intervals, split_charts, step_charts, write_report
from stepdiv.toolkit.predict.confidence import Confidence


@pytest.fixture
def ax():
    return Figure().subplots()


def curves(ax):
    return {line.get_label(): line.get_xydata().T for line in ax.lines}


def test_the_default_confidence_never_saw_the_problem(monkeypatch):
    traces, judged = solutions(), []
    for i, trace in enumerate(traces):
        trace.group = i // 3
    traces[0].label = None
    fit = stepdiv.CorrectnessClassifier.fit

    def remember(self, X, y=None):
        self.seen_ = {trace.group for trace in X}
        return fit(self, X[:30], None)

    def judge(self, X):
        judged.extend((t.group in self.seen_) for t in X if t.label is not None)
        return np.array([trace.group for trace in X]) / 40

    monkeypatch.setattr(stepdiv.CorrectnessClassifier, "fit", remember)
    monkeypatch.setattr(stepdiv.CorrectnessClassifier, "_log_odds", judge)
    found = plot.confidence_of([*traces, awkward.broken()])
    assert judged == [False] * 119
    expected = 1 / (1 + np.exp(-(np.arange(120) // 3) / 40))
    np.testing.assert_allclose(found.values, [*expected, np.nan])
    assert found.is_probability and "out-of-fold" in found.account


def test_a_fitted_model_is_not_called_held_out():
    traces = solutions()
    gate = stepdiv.Gate(risk=0.3).fit(traces)
    found = plot.confidence_of(traces, gate)
    assert "flatter" in found.account and "out-of-fold" not in found.name + found.account
    np.testing.assert_equal(found.accepted, gate.predict(traces))
    for trace in traces:
        trace.tokens["logprob"] *= 9
    with pytest.warns(UserWarning, match="drifted"):
        assert "drifted" in plot.confidence_of(traces, gate.estimator_).account


@pytest.mark.parametrize("source", [None, "mean entropy", "level"])
def test_only_a_probability_has_a_reliability_curve(source, ax):
    with pytest.raises(ValueError, match="not a probability"):
        plot.reliability(solutions()[:12], source, ax=ax)


def test_an_estimators_stored_probability(ax):
    traces = solutions()[:3]
    for trace, value in zip(traces, (0.25, 0.75), strict=False):
        trace.steps["whole_confidence/p_true"] = np.full(trace.n_steps, value, np.float32)
    np.testing.assert_equal(plot.confidence_of(traces, "p_true").values, [0.25, 0.75, np.nan])
    assert plot.reliability(traces, "p_true", ax=ax).lines[1].get_xdata().tolist() == [0.25, 0.75]


@pytest.mark.parametrize("is_probability", [False, True])
def test_a_stored_confidence_is_what_its_estimator_says_it_is(is_probability, ax):
    class Half(stepdiv.estimators.Estimator):
        def estimate(self, cases, whole):
            return [0.5] * len(cases)

    estimator, traces = Half(), solutions()[:3]
    estimator.name, estimator.is_probability = "half", is_probability
    estimator.add_to(traces)
    assert plot.confidence_of(traces, "half").is_probability == is_probability
    label = plot.trajectories(traces, "confidence/half", ax=ax).get_ylabel()
    assert label == ("probability" if is_probability else "confidence")


def test_a_reward_that_an_earlier_release_stored_is_a_ranking(ax):
    traces = solutions()[:3]
    for trace in traces:
        trace.steps["whole_confidence/reward"] = np.full(trace.n_steps, 0.5)
    with pytest.raises(ValueError, match="reward is not a probability"):
        plot.reliability(traces, "reward", ax=ax)


def test_curves_by_hand(ax):
    traces, confidence = solutions()[:6], [0.95, 0.95, 0.65, 0.62, 0.1, np.nan]
    for trace, label in zip(traces, [True, False, True, True, False, True], strict=True):
        trace.label = label
    drawn = curves(plot.risk_coverage(traces, confidence, ax=ax))["confidence"]
    np.testing.assert_allclose(drawn, [[0.4, 0.6, 0.8, 1], [1 / 2, 1 / 3, 1 / 4, 2 / 5]])
    drawn = curves(plot.reliability(traces, confidence, ax=ax))["confidence, ECE 0.35"]
    np.testing.assert_allclose(drawn, [[0.1, 0.635, 0.95], [0, 1, 0.5]])
    drawn = curves(plot.histogram(traces, confidence, ax=ax))
    assert (drawn["right"][1].sum(), drawn["wrong"][1].sum()) == (2 * 3, 2 * 2)


def test_roc_stands_beside_length(ax):
    traces = solutions()
    drawn, right = curves(plot.roc(traces, "mean entropy", ax=ax)), labels(traces)
    signals = {
        "mean entropy": [-trace.tokens["entropy"].mean() for trace in traces],
        "length": [-trace.n_tokens for trace in traces],
    }
    for name, values in signals.items():
        area = metrics.auroc(right, values)
        low, high = metrics.auroc_interval(right, values, range(120))
        x, y = drawn[f"{name} {area:.2f} ({low:.2f}–{high:.2f})"]
        assert np.diff(x) @ (y[1:] + y[:-1]) / 2 == pytest.approx(area)
    assert len({line.get_linestyle() for line in ax.lines[1:]}) == 2
    with pytest.raises(ValueError, match="every labelled answer is right"):
        plot.roc([trace for trace in traces if trace.label], ax=ax)


def test_cut_off_traces_have_their_own_trajectory(ax):
    traces = [awkward.track("a\nb") for _ in range(3)]
    for trace, value, label in zip(traces, (1, 2, 9), (True, False, False), strict=True):
        trace.end("stop" if value < 9 else "length")
        trace.steps["confidence/x"], trace.label = np.full(2, value, np.float32), label
    drawn = curves(plot.trajectories(traces, "confidence/x", ax=ax))
    means = {name: y.mean() for name, (_, y) in drawn.items()}
    assert means == {"right (1)": 1, "wrong (1)": 2, "cannot be judged (1)": 9}


def test_one_wild_confidence_leaves_the_histogram_its_bins():
    traces, values = solutions(), np.append(np.linspace(-1, 0, 119), -165)
    chart = confidence_charts.histogram(traces, Confidence("signal", "", values))
    counts = sum(series.y[::2] for series in chart.series)
    assert counts.sum() == 120 and counts.max() < 10


def test_trajectories_weigh_steps_by_overlap_and_skip_gaps(ax):
    traces = [awkward.track("a\nb\nc\nd"), awkward.track("a"), awkward.broken()]
    for trace, values in zip(traces, ([0, 4, np.nan, 8], [2], [9, 9, 9]), strict=True):
        trace.steps["confidence/x"], trace.label = np.array(values, np.float32), True
    alone = step_charts.trajectories(traces[:1], "confidence/x").series[0].y
    np.testing.assert_allclose(alone, [0, 0, 2, 4, 4, np.nan, np.nan, 8, 8, 8])
    drawn = curves(plot.trajectories(traces, "confidence/x", ax=ax))
    np.testing.assert_allclose(drawn["right (2)"][1], [1, 1, 2, 3, 3, 2, 2, 5, 5, 5])
    with pytest.raises(ValueError, match="no trace has a value of 'csd/typo'"):
        plot.trajectories(traces, "csd/typo", ax=ax)


@pytest.mark.parametrize(
    ("column", "limits"),
    [
        ("csd/js", (0, np.log(2))),
        ("sfc/kl", (0, None)),
        ("csd/hellinger", (0, 1)),
        ("csd/mine", (0, None)),
        ("entropy", (0, None)),
        ("confidence/p_true", (0, 1)),
        ("csd/entropy_diff", (None, None)),
    ],
)
def test_a_band_ends_where_its_values_must(column, limits, ax):
    traces, values = [awkward.track("a\nb") for _ in range(3)], [0.01, 0.02, 0.65]
    table, _, name = column.partition("/") if column[:3] in ("csd", "sfc") else ("steps", 0, column)
    for trace, value in zip(traces, values, strict=True):
        getattr(trace, table)[name] = np.full(1 + (table == "steps"), value)
    band = plot.trajectories(traces, column, ax=ax).collections[0].get_paths()[0].vertices[:, 1]
    students = stats.ttest_1samp(values, 0).confidence_interval()
    assert students.low < 0 and students.high > 1
    expected = [x if limit is None else limit for x, limit in zip(students, limits, strict=True)]
    np.testing.assert_allclose([band.min(), band.max()], expected)


@pytest.mark.parametrize("samples", [1, 4])
def test_repeating_each_problem_narrows_no_interval(samples):
    values, problems = np.random.default_rng(0).normal(size=15), np.arange(15).repeat(samples)
    _, *band = intervals.mean_interval(values[problems, None], problems)
    np.testing.assert_allclose(np.ravel(band), stats.ttest_1samp(values, 0).confidence_interval())
    wilson = stats.binomtest((values > 0).sum(), 15).proportion_ci(method="wilson")
    np.testing.assert_allclose(intervals.share_interval(values[problems] > 0, problems)[1:], wilson)


@pytest.mark.parametrize(
    ("values", "parts"),
    [
        (["10", 9, "9", None], {"9": 2, "10": 1, "(none)": 1}),
        (["Hard", "Easy", "Medium"], {"Easy": 1, "Medium": 1, "Hard": 1}),
        ([*range(12), np.nan], {"0–2": 3, "3–5": 3, "6–8": 3, "9–11": 3, "(none)": 1}),
        ("abcdefghii", dict.fromkeys("abcdef", 1) | {"i": 2, "(other)": 2}),
        ([None], {"(none)": 1}),
    ],
)
def test_parts(values, parts):
    split = split_charts.split_by([stepdiv.Trace(meta={"Difficulty": value}) for value in values])
    assert [(name, among.sum()) for name, among in split.parts.items()] == list(parts.items())


def test_the_split_draws_names_as_they_are(ax):
    traces = solutions()[:40]
    for trace in traces[::2]:
        trace.meta["level"] = "$\\oops$"
    drawn = curves(plot.by_difficulty(traces, "mean entropy", ax=ax))["length"][1]
    parts = traces[1::2], traces[::2]
    assert drawn.tolist() == [metrics.auroc(labels(x), [-t.n_tokens for t in x]) for x in parts]
    drawn = curves(plot.by_difficulty(traces, "length", show="right", ax=ax))["share right"][1]
    assert drawn.tolist() == [labels(part).mean() for part in parts]
    ax.figure.draw_without_rendering()


def test_one_traces_curves(ax):
    trace = awkward.hostile()
    entropy, _, _, confidence, mark = curves(plot.step_curves(trace, ax=ax)).values()
    np.testing.assert_equal([entropy[1], confidence[1]], [trace.steps["entropy"], [0.25, np.nan]])
    assert mark[0, 0] == trace.steps["entropy"].argmax()


def matrix(source, measure="js", **options):
    image = plot.divergence_matrix(source, measure, ax=Figure().subplots(), **options).images[0]
    return image.get_array().filled(np.nan)


@pytest.mark.parametrize("measure", MEASURES)
def test_without_a_model_the_matrix_has_only_what_the_trace_holds(measure):
    ids = toy.encode("abcde")
    whole = matrix(stepdiv.pairwise_divergences(toy.logits_for(ids)), measure)
    for i, j in ((0, 2), (0, 3), (1, 3)):
        whole[i, j] = whole[j, i] = np.nan
    np.testing.assert_allclose(
        matrix(toy.track(ids, steps=1), measure), whole, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("name", [real.SMOL, pytest.param(real.T5, marks=pytest.mark.slow)])
def test_the_matrix_from_a_model(name):
    model, tokenizer = real.load(name)
    with stepdiv.record(model, tokenizer, steps=2, temperature=0.7) as recording:
        inputs = real.inputs(real.PROMPTS[1:], name)
        output = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, **real.ORACLE)
    (trace,) = recording.traces
    p = (torch.cat(output.logits).double() / 0.7).softmax(-1).cpu().numpy()
    means = [p[trace.tokens["step"] == i].mean(0) for i in range(trace.n_steps)]
    expected = [[stats.entropy(a, b) for b in means] for a in means]
    np.testing.assert_allclose(matrix(trace, "kl", model=model), expected, atol=1e-3)
    trace.prompt_ids = trace.prompt_ids[:2]
    with pytest.raises(ValueError, match="off the trace's"):
        matrix(trace, model=model)


def test_the_page_needs_no_matplotlib_and_a_refusal_loses_nothing(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("matplotlib")]:
        monkeypatch.setitem(sys.modules, name, None)
    traces, path = solutions()[:5], tmp_path / "report.html"
    write_report(traces, path)
    before = path.read_bytes()
    refusals = {
        "no trace has 'hardness' in its meta": {"by": "hardness"},
        "or a meta column of numbers, got 'luck'": {"confidence": "luck"},
        "for each of the 5 traces": {"confidence": [1, 2]},
        "not a classifier": {"confidence": stepdiv.TraceFeatures()},
    }
    for message, options in refusals.items():
        with pytest.raises(ValueError, match=message):
            write_report(traces, path, **options)
    with pytest.raises(ValueError, match=r"must be an \.html file"):
        write_report(traces, tmp_path / "run.safetensors")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_stored_score_past_one_is_not_taken_for_a_probability(tmp_path):
    traces = solutions()[:20]
    for trace in traces:
        trace.steps["whole_confidence/nats"] = np.full(trace.n_steps, 5.0 + trace.label)
    stepdiv.report.write_report(traces, tmp_path / "r.html", confidence="nats")
    assert "is the score that the estimator" in (tmp_path / "r.html").read_text()


def test_a_comparisons_plots(ax):
    traces = compared.traces()
    for by in ("position", "token_class", "source"):
        parts = stepdiv.Comparison(traces).split(by)
        drawn = plot.kl_split(traces, by, ax=Figure().subplots())
        assert [x.get_text() for x in drawn.get_xticklabels()] == [x.name for x in parts]
        np.testing.assert_allclose(curves(drawn)["mean KL"][1], [x.kl for x in parts])
        bars = np.array(drawn.collections[0].get_segments())[..., 1]
        np.testing.assert_allclose(bars, [x.kl_interval for x in parts])
    assert len(plot.kl_split(traces, "size", ax=Figure().subplots()).get_xticks()) == 4
    drawn, kls = curves(plot.step_curves(traces[3], ax=ax)), traces[3].steps["compare/kl"]
    np.testing.assert_allclose(drawn["compare/kl"][1], kls)
    assert drawn["highest KL"][0, 0] == kls.argmax()
    with pytest.raises(ValueError, match="compare did not make it"):
        plot.kl_split(solutions(), ax=ax)
