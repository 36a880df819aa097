"""What `stepdiv.confidence` decides, and that every route to a confidence agrees with it."""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from commands import run
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from solutions import logged, oddities, solutions

import stepdiv
from stepdiv import CorrectnessClassifier, Gate, confidence
from stepdiv.cli.serve import Describer
from stepdiv.toolkit.predict.evaluation.voting_study import study

FILES = Path(__file__).parent / "files"


@pytest.fixture(autouse=True)
def quickly_in_a_scratch_folder(monkeypatch, tmp_path, few_draws):
    monkeypatch.chdir(tmp_path)


def reply(*pairs, **more):
    tokens, logprobs = map(list, zip(*pairs, strict=True))
    return stepdiv.from_completion({"tokens": tokens, "logprobs": logprobs, **more})[0]


def said(text, doubted=(), **more):
    words = text.replace(" ", "\0 ").split("\0")
    return reply(*((x, -9.0 if x.strip(" .,") in doubted else -0.05) for x in words), **more)


def of_log(problems, samples=1, seed=0):
    traces = []
    for line in logged(problems, samples, seed):
        (trace,) = stepdiv.from_completion(line, prompt=line["question"])
        traces.append(replace(trace, group=line["id"], label=trace.answer == str(line["answer"])))
    return traces


def with_settings(traces, **settings):
    return [replace(trace, settings=trace.settings | settings) for trace in traces]


@functools.cache
def fitted(kind):
    return {
        "logistic": CorrectnessClassifier(C=1),
        "steps": stepdiv.StepClassifier(),
        "mlp": stepdiv.SequenceClassifier("mlp", max_epochs=2),
        "gate": Gate(CorrectnessClassifier(C=1), risk=0.5),
    }[kind].fit(solutions())


@pytest.mark.parametrize("kind", ["logistic", "steps", "mlp", "gate"])
def test_what_cannot_be_judged_has_no_confidence_by_any_route(kind):
    classifier, whole = fitted(kind), next(t for t in solutions() if t.label and t.n_steps > 1)
    broken = toy.track(toy.encode("x=1", "<eos>"), logits=torch.full((4, 300), math.nan))
    lost = {name: x * np.nan for name, x in whole.sfc.items()}
    traces = [whole, broken, oddities()[0], stepdiv.Trace()]
    traces.append(replace(whole, sfc=lost, sfc_missing=True))
    reasons = ("length", "criterion", "confidence", "interrupted")
    traces += [replace(whole, finish_reason=reason) for reason in reasons]
    values = confidence(traces, classifier)
    assert values[0] > 0.5 and np.isnan(values[1:]).all()
    assert classifier.predict_proba(traces)[:, 1].tolist() == [values[0], *[0] * 8]
    assert classifier.predict(traces).tolist() == [True, *[False] * 8]
    reviewed = [doubt.index for doubt in stepdiv.review(traces, classifier, 1.0)]
    assert reviewed == [1, 3, 4, 0, 2, 5, 6, 7, 8]  # those that were cut off come last
    np.testing.assert_equal(stepdiv.plot.confidence_of(traces, classifier).values, values)
    served = [Describer(classifier)(trace)["probability"] for trace in traces[:3]]
    assert served == [pytest.approx(values[0]), None, None]
    stepdiv.save(traces, "run")
    stepdiv.save_estimator(classifier, "model")
    rows = run("predict", "run", "--classifier-file", "model", "--json")
    assert [row["probability"] for row in rows] == [values[0], *[None] * 8]


def test_a_lost_signal_matters_only_to_what_uses_it():
    traces = solutions()[:40]
    traces[0].sfc_missing = True
    pipeline = make_pipeline(stepdiv.TraceFeatures("sfc"), LogisticRegression())
    assert np.isnan(confidence(traces[:2], pipeline.fit(traces[1:3], [0, 1]))).tolist() == [1, 0]
    for classifier in (None, CorrectnessClassifier(C=1), stepdiv.StepClassifier()):
        assert np.isfinite(confidence(traces, classifier and classifier.fit(traces))).all()


def test_a_fit_leaves_out_what_cannot_be_judged():
    traces = solutions()[:40]
    others = [replace(trace, finish_reason="length", label=None) for trace in traces[:5]]
    with_others = CorrectnessClassifier(C=1).fit([*others, *traces, stepdiv.Trace()])
    expected = confidence(traces, CorrectnessClassifier(C=1).fit(traces))
    np.testing.assert_array_equal(confidence(traces, with_others), expected)
    with pytest.raises(ValueError, match="all 5 traces are cut off"):
        CorrectnessClassifier().fit(others, [0, 1, 0, 1, 0])


def test_unknown_log_probabilities_are_doubted():
    ordinary = said("It is 4", doubted=["4"])
    known = [("It", -0.1), (" is", -0.1), (" 4", -0.1)]
    for rest in ([(" x", math.nan)] * 8, [(" x", math.nan)], [(" x", None)] * 8):
        assert stepdiv.review([ordinary, reply(*known, *rest)], budget=1)[0].index == 1
    withheld, sure = confidence([reply(*known, (" x", -9999)), reply(*known, (" x", -0.1))])
    assert -math.inf < withheld < sure


@pytest.mark.parametrize("stand_in", [-9999, -math.inf, None])
@pytest.mark.parametrize(
    "parts", [("The answer is", " 4", "."), ("It is", " Paris", "."), ('{"a": "', "b", '"}')]
)
def test_an_answer_of_unknown_probability_is_never_sure(parts, stand_in):
    doubtful, unknown = (reply(*zip(parts, (-0.1, x, -0.1), strict=True)) for x in (-12, stand_in))
    gate = Gate("mean log-probability", risk=0.9).fit(of_log(30))
    for scorer in (None, "numbers and answer", gate, CorrectnessClassifier(C=1).fit(of_log(30))):
        assert np.isnan(confidence([doubtful, unknown], scorer)).tolist() == [False, True]
        assert stepdiv.review([doubtful, unknown], scorer, 1)[0].index == 1
    assert gate.predict([doubtful, unknown]).tolist() == [True, False]
    assert stepdiv.vote([unknown]).answer == doubtful.answer


def test_a_response_with_no_content_has_no_confidence():
    texts = [[" ", "\n"], ["<think>", "hm", " 4"], ["<think>", "4", "</think>", "\n"]]
    texts.append(["<think>", "hm", "</think>", "4"])
    traces = [reply(*((x, -0.01) for x in tokens), finish_reason="stop") for tokens in texts]
    traces.insert(0, toy.track(toy.encode("<eos>")))
    assert np.isnan(confidence(traces)).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(("reason", "label"), [("interrupted", None), ("length", True)])
def test_a_conversation_is_cut_off_if_any_turn_is(reason, label):
    first, last = said("We add them and"), replace(said("The answer is 4."), label=True)
    assert np.isfinite(confidence([stepdiv.join([first, last])])).all()
    first.end(reason)
    joined = stepdiv.join([first, last])
    assert (joined.finish_reason, joined.label) == (reason, label)
    assert np.isnan(confidence([joined])).all()


@pytest.mark.parametrize(
    ("text", "reason", "label"),
    [
        ("The answer is 12. So", "interrupted", None),
        ("The answer is 12. So", "length", True),
        ("She has 12 and", "length", None),
        ("She has 12 and", "stop", True),
    ],
)
def test_a_new_ending_keeps_only_a_label_that_still_holds(text, reason, label):
    trace = replace(said(text), label=True)
    trace.end(reason)
    assert trace.label is label


def test_a_pipeline_is_checked_like_a_classifier():
    seen, moved = of_log(60), of_log(60, seed=1)
    pipeline = make_pipeline(stepdiv.TraceFeatures(), LogisticRegression())
    pipeline.fit(seen, [trace.label for trace in seen])
    traces = [seen[0], replace(seen[0], finish_reason="length")]
    with pytest.raises(ValueError, match=r"trace 1 cannot be judged \(cut off\)"):
        pipeline.predict_proba(traces)
    expected = [pipeline.predict_proba(seen[:1])[0, 1], np.nan]
    np.testing.assert_equal(confidence(traces, pipeline), expected)
    for trace in moved:
        trace.tokens["logprob"] *= 4
    with pytest.warns(UserWarning, match="drifted"):
        confidence(moved, pipeline)


def test_sfc_as_a_step_column_is_a_signal_too():
    traces = solutions()[:40]
    classifier = CorrectnessClassifier(groups=["steps/sfc/js"], C=1).fit(traces)
    assert np.isnan(confidence([replace(traces[0], sfc_missing=True)], classifier)).all()


def test_errors_name_their_cause():
    traces = of_log(30)
    for estimator in ("length", Gate("length", risk=0.9).fit(traces)):
        with pytest.raises(ValueError, match="weighted by probabilities"):
            stepdiv.vote(traces[:1], "classifier", estimator=estimator)
    with pytest.raises(ValueError, match="CorrectnessClassifier is a class"):
        confidence(traces, CorrectnessClassifier)
    with pytest.raises(ValueError, match="log-probabilities give no entropy"):
        confidence(traces, "mean entropy")
    mixed = traces + with_settings(traces, model="other")
    with pytest.raises(ValueError, match="the Gate's own check_settings=False"):
        Gate(CorrectnessClassifier(C=1, check_settings=False)).fit(mixed)


def test_the_default_score_finds_the_doubt_however_the_answer_is_worded():
    name = ["Harold", "Finch"]
    short, long, sure = confidence(
        [
            said("The author is Harold Finch.", name),
            said("The author is Harold Finch, a man from the north of England.", name),
            said("The author is Harold Finch."),
        ]
    )
    assert (short, long, sure) == pytest.approx((-4.5, -4.5, -0.025))
    value, key = (reply(('{"city": "', a), ("Rome", b), ('"}', 0)) for a, b in ((0, -3), (-3, 0)))
    assert confidence([value])[0] == pytest.approx(confidence([key])[0] - 3)


def test_a_doubtful_tool_call_counts_in_a_conversation():
    calls = [reply(('{"city": "', 0), ("Rome", doubt), ('"}', 0)) for doubt in (-5, 0)]
    doubtful, sure = (stepdiv.join([call, said("It is sunny.")]) for call in calls)
    assert doubtful.fields()["turns[0].city"].logprob == -5
    assert confidence([doubtful])[0] < confidence([sure])[0] - 5
    assert len(set(confidence([doubtful, sure], "numbers and answer").round())) == 1


def test_length_is_not_clipped():
    traces = of_log(12)
    for i, trace in enumerate(traces):
        size, trace.label = 11_000 + 150 * i, i < 6
        trace.token_ids = np.full(size, -1)
        trace.tokens = {name: np.resize(x, size) for name, x in trace.tokens.items()}
        trace.tokens["text"] = ["a"] * size
    assert stepdiv.evaluate(traces, classifiers={}, folds=2).scores["length"].auroc == 1


def test_a_part_with_one_right_answer_has_no_interval():
    traces = of_log(60)
    right = [trace for trace in traces if trace.label]
    for trace in traces:
        trace.meta["part"] = "one" if trace is right[0] or not trace.label else "rest"
    result = stepdiv.evaluate(traces, classifiers={}, by="part")
    part = result.by["part"]["one"].scores["mean log-probability"]
    assert np.isfinite([part.auroc, *result.scores["length"].auroc_interval]).all()
    assert np.isnan(part.auroc_interval).all()
    assert np.isnan(stepdiv.metrics.auroc_interval([1, *[0] * 20], range(21))).all()


def test_a_cut_off_response_votes_only_with_an_answer_that_it_states():
    cut = said("She starts with 12 and then", finish_reason="length")
    stored = replace(cut, answer="12")  # as release 0.1.0 has it
    assert cut.answer is None and stepdiv.vote([cut, stored, stored, said("So 7.")]).answer == "7"
    stated = said("The answer is 12. Next we", finish_reason="length")
    assert stepdiv.vote([stated]).answer == "12" and not stepdiv.settled([stored] * 9)


def test_your_own_comparison_is_given_the_texts():
    texts = [f"It is {city}, founded in 1788." for city in ("Sydney", "Perth", "Perth")]
    result = stepdiv.vote(map(said, texts), same=lambda a, b: a[:8] == b[:8])
    assert result.shares == pytest.approx({texts[1]: 2 / 3, texts[0]: 1 / 3})


def test_the_study_has_no_rows_for_a_cut_that_cuts_nothing():
    traces = of_log(2, 3)
    for trace in traces:
        trace.tokens["top_k_confidence"] = np.ones(trace.n_tokens)
    names = [row["vote"] for row in study(traces, window=2048, warm_up=1)[0].rows]
    assert "deepconf" in names and not any("online" in name for name in names)


@pytest.mark.parametrize("setting", ["model", "adapter"])
def test_another_model_is_refused_unless_you_say_so(setting):
    ours, theirs = (with_settings(of_log(30), **{setting: name}) for name in "ab")
    for estimator in (CorrectnessClassifier(C=1), stepdiv.StepClassifier(), Gate("length", 0.9)):
        with pytest.raises(ValueError, match=f"their {setting} is 'a' and 'b'"):
            estimator.fit(ours + theirs)
        with pytest.raises(ValueError, match=f"trace 2 .* {setting} is 'b'.*check_settings=False"):
            confidence([stepdiv.Trace(), ours[0], theirs[0]], estimator.fit(ours))
        expected = confidence(ours, estimator)
        estimator.set_params(check_settings=False)
        np.testing.assert_array_equal(confidence(theirs, estimator), expected)
        estimator.fit(ours + theirs)


@pytest.mark.parametrize(
    "change", [{"sampling": {"temperature": 1.5}}, {"prompt": "other"}, {"instruction": "other"}]
)
def test_a_gate_refuses_another_way_of_asking(change):
    unrecorded = of_log(30)
    seen = with_settings(unrecorded, sampling={"temperature": 0}, prompt="p", instruction="i")
    other, gate = with_settings(seen, **change), Gate("length", risk=0.9).fit(seen)
    with pytest.raises(ValueError, match="bound does not hold"):
        gate.predict(other)
    with pytest.raises(ValueError, match="different settings"):
        Gate("length").fit(seen + other)
    served = Describer(gate)(other[0])
    assert served["accepted"] is False and "other settings" in served["refused"]
    assert gate.predict(unrecorded).all()
    assert Gate("length", risk=0.9).fit(unrecorded).predict(other).all()
    with pytest.warns(UserWarning, match="drifted.*other settings"):
        CorrectnessClassifier(C=1).fit(seen).predict_proba(other)


def test_a_system_prompt_for_each_problem_is_no_setting():
    traces = [replace(t, settings=t.settings | {"prompt": t.group}) for t in of_log(40)]
    assert Gate("length", risk=0.9).fit(traces[:30]).predict(traces[30:]).all()


def test_a_classifier_of_a_commands_run_takes_traces_with_no_token_class():
    plain = toy.track(toy.encode("x=1\nx=2", "<eos>"))
    gate = Gate("mean entropy", risk=0.9).fit(solutions())
    for classifier in (gate, *map(fitted, ("logistic", "steps", "gate"))):
        assert np.isfinite(confidence([plain], classifier)).all()


def test_every_method_checks_for_drift():
    classifier, moved = CorrectnessClassifier(C=1).fit(of_log(60)), of_log(60, seed=1)
    for trace in moved:
        trace.tokens["logprob"] *= 4
    for method in (classifier.predict_proba, classifier.decision_function, classifier.predict):
        with pytest.warns(UserWarning, match="drifted") as caught:
            method(moved)
        assert len(caught) == 1


def test_a_question_under_many_ids_is_one_problem():
    traces = [replace(trace, group=i) for i, trace in enumerate(of_log(15, 20))]
    assert stepdiv.evaluate(traces, classifiers={}).problems == 15
    with pytest.warns(UserWarning, match="15 held-out problems are too few"):
        assert not Gate("mean log-probability").fit(traces).predict(traces).any()
    with pytest.raises(ValueError, match="different problems"):
        stepdiv.vote([replace(trace, group=None) for trace in traces[19:21]])


def test_few_fellow_samples_are_too_few():
    traces = of_log(403)
    for one, other in zip(traces[:3], traces[3:6], strict=True):
        other.prompt = one.prompt
    with pytest.raises(ValueError, match=r"only 6 of the 403 .* too few"):
        CorrectnessClassifier(labels="agreement").fit(traces)


def test_a_doubtful_list_sets_no_scale_and_no_bound():
    truth = of_log(200)
    stepdiv.save([replace(trace, label=None) for trace in truth], "run")
    run("review", "run", "--budget", 60)
    right = {trace.group: trace.label for trace in truth}
    rows = (line.split(",") for line in Path("review.csv").read_text().splitlines())
    verdicts = [f"{row[0]},{right[row[2]]}" for row in rows if row[2:] and row[2] in right]
    Path("filled.csv").write_text("\n".join(["trace_id,verdict", *verdicts]))
    sample = stepdiv.read_labels(traces := stepdiv.load("run"), "filled.csv")
    by_hand = [replace(trace, meta={}) for trace in traces]
    classifier = CorrectnessClassifier(C=1).fit(truth)
    for use, given in (
        *((use, sample) for use in (classifier.calibrate, classifier.fit, Gate("length").fit)),
        (Gate("length").fit, by_hand),
    ):
        with pytest.raises(ValueError, match="no random sample"):
            use(given)
    stepdiv.read_labels(truth, "filled.csv")  # which only corrects labels
    CorrectnessClassifier(C=1).fit(truth)


def test_a_summary_is_flat_and_plain():
    trace = replace(said("It is 4", doubted=["4"]), group=np.int64(3), label=np.True_)
    expected = {"tokens": 3, "steps": 1, "cut_off": False, "broken": False, "group": 3, "sample": 0}
    expected |= {"answer": "4", "label": True, "mean_logprob": -9.1 / 3, "min_logprob": -9}
    assert trace.summary() == pytest.approx(expected)
    odd = replace(reply(("a", math.nan)), group=10**30, answer="\ud800")
    for summary in (x.summary() for x in (trace, odd, stepdiv.Trace(), *oddities())):
        assert set(map(type, summary.values())) <= {str, int, float, bool}
        assert json.loads(json.dumps(summary, allow_nan=False, ensure_ascii=False).encode())


@pytest.mark.parametrize("name", ["agreement", "plain-gate", "frozen-gate", "lstm"])
def test_what_the_first_release_stored_predicts_as_it_did(name):
    """The traces' meta has what that release gave for them."""
    stored = stepdiv.load(FILES / "judged-0.1.0.safetensors")
    classifier = stepdiv.load_estimator(FILES / f"{name}-0.1.0.safetensors")
    values, verdicts = zip(*(trace.meta[name] for trace in stored), strict=True)
    for traces in (stored, with_settings(stored, sampling={}, prompt="p", adapter=None)):
        assert confidence(traces, classifier) == pytest.approx(values, abs=1e-6)
        assert tuple(classifier.predict(traces)) == verdicts
