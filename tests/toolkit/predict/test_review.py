import csv
import io
import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from commands import run
from solutions import logged, solutions

import stepdiv
from stepdiv.core.trace import storage
from stepdiv.report import write_report


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def trace(*pairs):
    tokens, logprobs = map(list, zip(*pairs, strict=True))
    return stepdiv.from_completion({"tokens": tokens, "logprobs": logprobs})[0]


def test_the_most_doubtful_come_first_each_with_its_span():
    traces = [
        trace(("Well", -9), (" 3", -0.5), (" and", -0.1), (" 12", -0.1)),
        trace(
            ('{"city', -9),
            ('": "', -9),
            ("Rome", -0.2),
            ('", "n', -1),
            ('": ', 0),
            ("4", -2),
            ("}", 0),
        ),
        stepdiv.Trace(),
        trace(("It", -0.1), (" purrs", -0.3), (" a", -0.1), (" lot", -0.1), *[(" so", -0.01)] * 6),
    ]
    found = stepdiv.review(traces, budget=1.0)
    assert [(x.index, x.span and x.span.text, x.field) for x in found] == [
        (2, None, None),
        (1, "4", "n"),
        (0, "3", None),
        (3, "purrs", None),
    ]
    assert [len(stepdiv.review(iter(traces), budget=x)) for x in (1, 0.3, 9)] == [1, 2, 4]
    assert stepdiv.review(traces, lambda t: -t.n_tokens, 2)[1].index == 3
    with pytest.raises(ValueError, match="budget"):
        stepdiv.review(traces, budget=5.0)


def test_in_a_few_words_the_doubtful_part_is_one_of_them():
    short = trace(("The", -0.1), (" capital", -0.1), (" is", -0.1), (" Lima", -2), (".", -0.1))
    assert stepdiv.review([short])[0].span.text == "Lima"


def test_a_list_quotes_a_chats_last_question_and_then_all_of_it():
    asked = trace(("It is 4", -1))
    asked.meta["question"] = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is 2 + 2?"},
    ]
    stepdiv.save([asked], "chat.safetensors")
    run("review", "chat.safetensors")
    (row,) = pandas.read_csv("review.csv").itertuples()
    assert row.question == "What is 2 + 2?"
    assert row.chat.splitlines() == ["system: Be brief.", "user: What is 2 + 2?"]


def test_verdicts_come_back_as_labels():
    lines = [{k: x for k, x in line.items() if k != "answer"} for line in logged(20, 2)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run("import", "log.jsonl", "-o", "run")
    run("review", "run", "--budget", "10%")
    with pytest.raises(ValueError, match="may hold verdicts"):
        run("review", "run")
    with pytest.raises(ValueError, match="has no verdict"):
        stepdiv.read_labels(stepdiv.load("run"), "review.csv")
    table = pandas.read_csv("review.csv").assign(verdict=["Right", "", " wrong", "FALSE"])
    assert table["score"].is_monotonic_increasing and table["context"][0].endswith(
        f"[[{table['answer'][0]}]]"
    )
    table[::-1].to_csv("filled.csv", sep=";", encoding="utf-8-sig")
    labelled = {
        (t.group, t.sample): t.label for t in stepdiv.read_labels(stepdiv.load("run"), "filled.csv")
    }
    assert labelled == {(table["group"][i], table["sample"][i]): i == 0 for i in (0, 2, 3)}
    with pytest.raises(ValueError, match="3 verdicts on traces that are not among these"):
        stepdiv.read_labels(solutions(3), "filled.csv")
    table.to_csv("wide.csv", sep="\t", encoding="utf-16", index=False)
    for name in ("filled.csv", "wide.csv"):
        with pytest.raises(ValueError, match="is a review list"):
            run("export", "run", "-o", name)
    table[table.columns[::-1]].to_csv("reordered.csv", index=False)
    for command in ("export", "report"):
        with pytest.raises(ValueError, match="would overwrite"):
            run(command, "run", "--labels", "reordered.csv", "-o", "reordered.csv")
    with pytest.raises(FileNotFoundError, match="filed"):
        run("evaluate", "run", "--labels", "filed")
    table.assign(verdict="rihgt").to_csv("typo.csv")
    with pytest.raises(ValueError, match="verdict is 'rihgt', and must be right or wrong"):
        run("evaluate", "run", "--labels", "typo.csv")


def reviewed(name, *options):
    """Lists some of an unlabelled run, and fills in the true verdicts."""
    if not Path("run").exists():
        lines = ({**line, "answer": None} for line in logged(200, 3))
        Path("log.jsonl").write_text("\n".join(map(json.dumps, lines)))
        run("import", "log.jsonl", "-o", "run")
    run("review", "run", "-o", name, *options)
    table = pandas.read_csv(name)
    table["verdict"] = table["answer"] == table["group"].str[1:].astype(int) + 10
    table.to_csv(name, index=False)
    return set(table["trace_id"])


@pytest.mark.parametrize(
    "command",
    [
        ["evaluate", "--classifier", "logistic", "--folds", 2, "--labels"],
        ["report", "--labels"],
        ["fit", "-o", "model", "--labels"],
        ["fit", "-o", "model", "--labels", "agreement", "--calibrate"],
    ],
)
def test_labels_of_the_doubtful_alone_are_not_taken_for_a_sample(command, recwarn, few_draws):
    for name, options in {"random.csv": ["--random"], "doubtful.csv": []}.items():
        reviewed(name, "--budget", 150, *options)
        if command[0] == "fit" and name == "doubtful.csv":
            with pytest.raises(ValueError, match="no random sample"):
                run("fit", "run", *command[1:], name)
            continue
        run(command[0], "run", *command[1:], name)
        warned = any("no random sample" in str(each.message) for each in recwarn)
        assert warned == (name == "doubtful.csv")
        if command[0] == "report":
            assert ("no random sample" in Path("report.html").read_text()) == warned


def test_a_report_warns_its_caller_once_of_labels_that_are_no_sample():
    traces = [replace(trace(("7", -i / 10)), label=i % 2 == 0) for i in range(60)]
    traces[:30] = [replace(sure, label=None) for sure in traces[:30]]
    with pytest.warns(UserWarning, match="no random sample") as caught:
        write_report(traces, "report.html")
    assert [each.filename for each in caught] == [__file__]
    assert "Warning: The labelled answers are no random sample" in Path("report.html").read_text()


def test_several_lists_add_up():
    first, second = (reviewed(f"{i}.csv", "--random", "--seed", i, "--budget", 20) for i in (1, 2))
    fit = ["fit", "run", "-o", "model", "--json", "--labels"]
    assert run(*fit, "1.csv", "--labels", "2.csv")["traces"] == len(first | second) > 20
    calibrated = run(*fit, "agreement", "--calibrate", "1.csv", "--calibrate", "2.csv")
    assert calibrated["calibration_labels"] == len(first | second)
    with pytest.raises(ValueError, match="as --calibrate"):
        run(*fit, "agreement", "--labels", "1.csv")


@pytest.mark.parametrize("by", ["trace", "step", "token"])
def test_tables_are_whole_however_the_run_is_cut_up(by, monkeypatch):
    traces = solutions(12)
    for i, each in enumerate(traces):
        each.meta = {"mixed": i if i < 6 else "x", "list": [i]} | ({"late": 0.5} if i > 8 else {})
    traces[-1].steps["mine"] = traces[-1].steps["entropy"]
    stepdiv.save(traces, "run")
    run("export", "run", "-o", "whole.csv", "--by", by)
    monkeypatch.setattr(storage, "_BATCH", 300)
    for name in ("parts.csv", "parts.parquet"):
        run("export", "run", "-o", name, "--by", by)
    whole, parts = (
        [*csv.DictReader(io.StringIO(Path(x).read_text()))] for x in ("whole.csv", "parts.csv")
    )
    expected, found = stepdiv.to_pandas(traces, by), pandas.read_parquet("parts.parquet")
    assert whole == parts and len(whole) == len(found) and {*found} == {*expected} == {*whole[0]}
    np.testing.assert_array_equal(found["entropy"], expected["entropy"])
    if by == "trace":
        assert [*found["mixed"][5:7], found["list"][3]] == ["5", "x", "[3]"]


@pytest.mark.parametrize("command", ["predict", "review"])
@pytest.mark.parametrize("tokens_at_once", [300, 6000])
def test_drift_is_of_the_whole_run_however_it_is_read(command, tokens_at_once, monkeypatch):
    """A batch of long traces holds too few problems to judge, and one of a sorted run is odd."""
    monkeypatch.setattr(storage, "_BATCH", tokens_at_once)
    seen, new = (
        [replace(*stepdiv.from_completion(x), group=x["id"]) for x in logged(300, 1, seed)]
        for seed in (0, 1)
    )
    for traces in (seen, new):
        traces.sort(key=lambda each: each.tokens["logprob"].mean())
    gate = stepdiv.Gate("mean log-probability", risk=0.5).fit(seen, [True] * len(seen))
    stepdiv.save_estimator(gate, "gate")
    stepdiv.save(new, "alike")
    for each in new:
        each.tokens["logprob"] *= 3
    stepdiv.save(new, "moved")
    with warnings.catch_warnings(action="error"):
        run(command, "alike", "--classifier-file", "gate", "-o", "alike.csv")
    with pytest.warns(UserWarning, match="drifted.*mean log-probability") as said:
        run(command, "moved", "--classifier-file", "gate", "-o", "moved.csv")
    assert len(said) == 1
