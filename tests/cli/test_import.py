import gzip
import json
from pathlib import Path

import pytest
from commands import run
from servers import chat_reply
from solutions import logged, solutions

import stepdiv
from stepdiv.cli import import_command
from stepdiv.toolkit.runs import importing

REPLY = chat_reply(["It", " is", " 7"])
REQUEST = {"messages": [{"role": "user", "content": "3 + 4?"}]}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def imported(lines, *options):
    Path("log.jsonl").write_text(
        "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    )
    return run("import", "log.jsonl", "-o", "run", "--json", *options), stepdiv.load("run")


def test_each_kind_of_line_and_what_is_skipped():
    pair, batch = (
        {"request": REQUEST, "response": REPLY, "user": "u"},
        {"custom_id": "b", "response": {"body": REPLY}},
    )
    failed = {"custom_id": "c", "response": None, "error": {"code": "expired"}}
    summary, traces = imported(
        [REPLY | {"id": "x"}, pair, "{broken", pair, batch, failed, *logged(1), {"a": 1}]
    )
    assert [fault[:23] for fault in summary["skipped"]] == [
        "line 3: it is not JSON:",
        "line 6: the request fai",
        "line 8: this is not a s",
    ]
    shared = traces[1].group
    assert [(t.group, t.sample) for t in traces] == [
        ("line 1", 0),
        (shared, 0),
        (shared, 1),
        ("b", 0),
        ("p0", 0),
    ]
    assert (traces[1].prompt, traces[1].meta["user"], traces[1].answer) == (
        "user: 3 + 4?\n",
        "u",
        "7",
    )
    assert [t.label for t in traces] == [None] * 4 + [traces[4].answer == "10"]
    with pytest.raises(ValueError, match="exists already"):
        imported([REPLY])


def test_references_are_joined_by_id():
    lines = [{"custom_id": x, "response": {"body": REPLY}} for x in ("1", "2", "3")]
    Path("key.csv").write_text("ID,Answer\nx,7\n")
    with pytest.raises(ValueError, match="no line has an id"):
        imported(lines, "--references", "key.csv")
    assert [*Path().glob("[.r]*")] == []
    Path("key.csv").write_text("ID,Answer\n2,8\n1,7\n")
    assert [t.label for t in imported(lines, "--references", "key.csv")[1]] == [True, False, None]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_as_it_may_be_saved(encoding):
    text = "\r\n\r\n".join(json.dumps(x | {"question": "é"}, ensure_ascii=False) for x in logged(2))
    Path("log.jsonl.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert run("import", "log.jsonl.gz", "-o", "run", "--json")["traces"] == 2
    assert stepdiv.load("run")[1].prompt == "é"


@pytest.mark.parametrize("k", [0, 3])
def test_the_toolkit_works_without_logits(k, monkeypatch, few_draws):
    monkeypatch.setattr(importing, "_SHARD", 5000)
    lines = logged(120, 2)
    for seed, line in enumerate(lines if k else ()):
        entries = chat_reply(line["tokens"], k, seed)["choices"][0]["logprobs"]["content"]
        line["top_logprobs"] = [x["top_logprobs"] for x in entries]
    _, traces = imported(lines)
    assert len([*Path("run").glob("shard-*")]) == 3 and traces[0].settings["top_k"] == k
    scores = run("evaluate", "run", "--json", "--folds", 2)["scores"]
    assert scores["logistic classifier"]["auroc"] > 0.85 and "mean entropy" not in scores
    run("fit", "run", "-o", "gate", "--risk", 0.4, "--confidence", 0.6)
    assert any(
        row["accepted"] for row in run("predict", "run", "--classifier-file", "gate", "--json")
    )
    for command in (
        ("export", "run", "-o", "a.csv", "--by", "trace"),
        ("report", "run"),
        ("study", "votes", "run"),
    ):
        run(*command)
    assert "logprob" in run("show", "run") and "entropy," not in Path("a.csv").read_text().replace(
        "top_k_entropy", ""
    )
    assert "Token " in traces[0]._repr_html_() and stepdiv.plot.step_curves(traces[0]).lines
    gate, exact = stepdiv.load_estimator("gate"), solutions(40)
    other = stepdiv.from_completion(chat_reply(["a"], 5))
    for judge, wrong in (
        (gate, exact),
        (gate, other),
        (stepdiv.CorrectnessClassifier().fit(exact), traces),
    ):
        with pytest.raises(ValueError, match="fit a classifier for each kind"):
            judge.predict_proba(wrong)


def test_it_counts_the_unlabelled():
    Path("log.jsonl").write_text(json.dumps(REPLY))
    assert "0 wrong, 0 skipped, 1 unlabelled" in run("import", "log.jsonl", "-o", "run")


def test_it_says_which_field_is_the_reference(monkeypatch):
    notes = []
    monkeypatch.setattr(import_command, "note", notes.append)
    imported(logged(10, 2))
    assert notes == ["the reference is 'answer'"]
