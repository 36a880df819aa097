"""What `stepdiv import` makes of logs as people keep them."""

import gzip
import json
import sys
from pathlib import Path

import pytest
from commands import run
from servers import chat_reply

import stepdiv
from stepdiv.cli import import_command

REPLY = chat_reply(["It", " is", " 7"])
ASKED = [{"role": "user", "content": "3 + 4?"}]
PAIR = {"request": {"messages": ASKED}, "response": REPLY}
KEY = "Zq81mXv0Lp3TnB7wYc5K"


@pytest.fixture(autouse=True)
def notes(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_command, "note", (said := []).append)
    return said


def imported(lines, *options):
    text = "\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines)
    Path("log.jsonl").write_text(text)
    return run("import", "log.jsonl", "-o", "run", "--json", *options), stepdiv.load("run")


def chunks(name, tokens, reason="stop"):
    def chunk(*choices):
        return {"id": name, "object": "chat.completion.chunk", "choices": choices}

    entries = ({"token": token, "logprob": -0.1} for token in tokens)
    return [
        *(chunk({"delta": {"content": x["token"]}, "logprobs": {"content": [x]}}) for x in entries),
        chunk({"delta": {}, "finish_reason": reason}),
        chunk(),
    ]


def places(key):
    image = {"type": "image_url", "image_url": {"url": f"https://h/a.png?sig={key}"}}
    return [
        {"headers": {"X-Anything": key}},
        {"request_headers": [["Authorization", f"Bearer {key}"]]},
        {"api_key": key, "note": f"tried {key} twice"},
        {"litellm_params": {"azure_ad_token": key, "extra": [{"Ocp-Apim-Subscription-Key": key}]}},
        {"url": f"https://h/v1?api-version=1&code={key}"},
        {"base": f"https://me:{key}@h/v1"},
        {"request": json.dumps({"messages": ASKED, "apiKey": key})},
        {"client": json.dumps({"config": json.dumps({"token": key})})},
        {"client": f"Client(api_key='{key}', timeout=5)"},
        {"command": f"curl -H 'x-goog-api-key: {key}' h"},
        {"argv": ["--api-key", key]},
        {"request": {"messages": [{"role": "user", "content": [image]}]}},
        {"request": {"password": key}, "response": {"error": {"message": f"Wrong: {key}."}}},
    ]


def test_no_credential_is_stored_or_printed(notes):
    lines = [*places(KEY), *places("hunter-2000"), {"sesame": KEY}, {"x": {"y": "sk-Test-abcd"}}]
    summary, traces = imported(PAIR | line for line in lines)
    assert len(traces) == len(lines) - 2
    run("export", "run", "-o", "all.csv", "--by", "trace")
    stored = [path.read_bytes() for path in (Path("all.csv"), *Path("run").iterdir())]
    for key in (KEY, "hunter-2000", "sk-Test-abcd"):
        assert key not in str((stored, summary, notes))
    assert "Wrong: [hidden]" in summary["skipped"][0]


def test_ordinary_columns_are_kept_whole():
    columns = {"max_tokens": 64, "key": "q1", "sort_key": "2024-01-01", "author": "A. N. Other"}
    columns |= {"usage": {"prompt_tokens": 3}, "eos_token": "<|endoftext|>", "first_token": "It"}
    columns |= {"request_id": "7f3a9c2e-1b4d-4e8a-9c3f-2a1b0c9d8e7f", "url": "https://h/q?page=2"}
    columns |= {"judge": "meta-llama/Meta-Llama-3.1-8B-Instruct", "note": "key: the sum is 7"}
    _, (trace,) = imported([PAIR | columns | {"answer_key": "seven-or-eight"}])
    assert trace.meta == columns | {"question": ASKED, "reference": "seven-or-eight"}


def test_what_a_header_or_a_token_repeats_is_no_credential():
    columns = {
        "id": "req-0001",
        "run_id": "req-0001",
        "events": [{"token": "JavaScript", "logprob": 0}],
    }
    line = {"question": "JavaScript?", "response": REPLY, "headers": {"X-Request-Id": "req-0001"}}
    _, (trace,) = imported([line | columns])
    assert trace.meta == columns | {"question": "JavaScript?"}


INSPECTED = {"message": REPLY["choices"][0]["message"], "logprobs": REPLY["choices"][0]["logprobs"]}
LINES = {
    "entries": {"question": "3 + 4?", "answer": "7", "logprobs": [{"token": "7", "logprob": -1}]},
    "ground truth": REPLY | {"question": "3 + 4?", "ground_truth": "7"},
    "target": REPLY | {"prompt": "3 + 4?", "Target": "7"},
    "aliases": PAIR | {"answer": "a week", "aliases": ["7"]},
    "a class": PAIR | {"answer": "7", "label": 0},
    "JSON as text": {
        "request": {"body": json.dumps({"messages": ASKED})},
        "response": json.dumps(REPLY),
        "answer": "7",
    },
    "a body as text": PAIR | {"response": {"body": json.dumps(REPLY)}, "answer": "7"},
    "Inspect AI": {
        "input": "3 + 4?",
        "choices": None,
        "target": "7",
        "messages": [*ASKED, INSPECTED["message"]],
        "output": {"choices": [INSPECTED | {"stop_reason": "stop"}], "error": None},
    },
}


@pytest.mark.parametrize("shape", LINES)
def test_a_line_gives_its_prompt_and_its_label(shape):
    _, (trace,) = imported([LINES[shape] | {"problem_id": "q1"}])
    assert trace.prompt in ("3 + 4?", "user: 3 + 4?\n")
    assert (trace.group, trace.label) == ("q1", True)


def test_inspects_token_limit_is_a_cut():
    output = {"choices": [INSPECTED | {"stop_reason": "max_tokens"}]}
    assert imported([LINES["Inspect AI"] | {"output": output}])[1][0].cut_off


def test_an_answer_that_is_the_models_own_is_refused():
    lines = [{"tokens": [str(i)], "logprobs": [-1], "answer": i} for i in range(10)]
    for log in (lines, [line | {"question": "?"} for line in lines[:3]]):
        with pytest.raises(ValueError, match="--answer-column"):
            imported(log)
    with pytest.raises(ValueError, match="--answer-column"):
        imported(line | {"ground_truth": 1} for line in lines[:3])
    assert imported(lines, "--answer-column", "answer")[0]["right"] == 10


@pytest.mark.parametrize(("text", "reason"), [("So 3 +", "length"), ("I give up", "stop")])
def test_a_reply_with_no_answer_does_not_clear_the_models_own(text, reason):
    lines = [{"tokens": [str(i)], "logprobs": [-1], "answer": i} for i in range(9)]
    last = {"tokens": [text], "logprobs": [-1], "finish_reason": reason, "answer": 3}
    with pytest.raises(ValueError, match="--answer-column"):
        imported([*lines, last])


@pytest.mark.parametrize(("text", "reference"), [("It is 4", 3), ("It is Rome.", "Paris")])
def test_one_wrong_answer_clears_the_reference(text, reference):
    lines = [{"tokens": [str(i)], "logprobs": [-1], "answer": i} for i in range(9)]
    summary, _ = imported([*lines, {"tokens": [text], "logprobs": [-1], "answer": reference}])
    assert (summary["right"], summary["wrong"]) == (9, 1)


def test_a_reply_cut_off_while_thinking_is_wrong():
    def line(reason, **message):
        choice = {"message": message, "logprobs": None, "finish_reason": reason}
        return PAIR | {"response": {"choices": [choice]}, "reference": "7"}

    cut = line("length", content=None, reasoning_content="The answer is 7. Or")
    with pytest.raises(ValueError, match="no log-probabilities"):
        imported([cut, line("stop", content="7")])
    summary, _ = imported([cut, PAIR | {"reference": "7"}])
    assert [summary[name] for name in ("right", "wrong", "cut_off", "skipped")] == [1, 1, 1, []]


def test_an_assigned_credential_is_hidden_though_it_is_all_letters():
    texts = {
        "Endpoint=x;AccountKey=ZqmadeUpJ;": "Endpoint=x;AccountKey=[hidden];",
        "password: swordfish": "password: [hidden]",
        "the api_key expired, so api_key=None": "the api_key expired, so api_key=None",
    }
    _, traces = imported([PAIR | {"conn": text} for text in texts])
    assert [trace.meta["conn"] for trace in traces] == [*texts.values()]


def test_chunks_on_lines_of_their_own_are_one_reply():
    first, second = chunks("a", ["It is", " 1", "2"]), chunks("b", ["So", " 3", "4"])
    mixed = [chunk for pair in zip(first, second, strict=True) for chunk in pair]
    events = [*(f"data: {json.dumps(x)}\n" for x in chunks("c", ["5", "6"])), "data: [DONE]"]
    failed, holed = chunks("d", ["12 +"], "error"), chunks("e", ["1", "2", "3"])
    holed[1] = "{cut"
    summary, traces = imported([*mixed, *events, *failed, *holed, REPLY, *chunks("f", "78")[:2]])
    assert [trace.text for trace in traces] == ["It is 12", "So 34", "56", "It is 7", "78"]
    assert [trace.finish_reason for trace in traces] == ["stop"] * 4 + ["interrupted"]
    assert len(summary["skipped"]) == 3


def test_a_reply_that_is_logged_twice_is_one_sample():
    other = chat_reply(["It", " is", " 7"], seed=1)
    replies = [REPLY | {"id": "a"}, REPLY | {"id": "a"}, REPLY | {"id": "b"}, other | {"id": "b"}]
    assert len(imported(PAIR | {"response": reply} for reply in replies)[1]) == 3


def test_a_cut_archive_gives_its_whole_lines():
    lines = "".join(json.dumps(chat_reply(["a", "b"], seed=i)) + "\n" for i in range(200))
    Path("log.jsonl.gz").write_bytes(gzip.compress(lines.encode())[:-2000])
    summary = run("import", "log.jsonl.gz", "-o", "run", "--json")
    assert 100 < summary["traces"] < 200 and "cut short" in summary["skipped"][0]


def test_a_grader_that_raises_leaves_its_trace_unlabelled(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("raising.py").write_text("def near(text, reference):\n    return float(reference) == 7")
    with pytest.warns(UserWarning, match="the grader raised ValueError"):
        summary, traces = imported(
            [PAIR | {"answer": x} for x in ("7", "3/4")], "--grader", "raising:near"
        )
    assert [(trace.answer, trace.label) for trace in traces] == [("7", True), ("7", None)]
    assert summary["undecided"] == 1 and "3/4" in traces[1].meta["grader_error"]


def test_an_answer_of_4400_digits_stops_no_command():
    huge = {"tokens": ['{"answer": ', "1" * 4400, "}"], "logprobs": [-0.1] * 3}
    imported([huge | {"answer": 7}, PAIR | {"answer": 7}])
    run("review", "run", "-o", "list.csv", "--budget", 2)
    run("report", "run", "-o", "page.html")
    assert "1111" in run("show", "run") and "1" * 4400 in Path("list.csv").read_text()
