"""`generate --base-url`: retries, failures and resuming. Every server is on loopback."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import toy
from commands import run, sums, write
from server_runs import (
    another_model,
    asked,
    error,
    generate,
    question,
    refusal,
    saved,
    solve,
    stored_text,
)
from servers import KEY, chat_reply, free_port, stand_in
from torch.distributed import HashStore

import stepdiv
from stepdiv.cli.serve import Describer
from stepdiv.hosts.served_model import CONTROL
from stepdiv.toolkit.files.problems import read_problems
from stepdiv.toolkit.runs.ranks import TorchrunRanks
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling
from stepdiv.toolkit.runs.run_loop import RunLoop

pytestmark = pytest.mark.usefixtures("with_a_key")


def broken_off(reason, **fields):
    reply = chat_reply(["12", " +", " 30"], 5, finish_reason=reason)
    reply["choices"][0] |= fields
    return 200, reply


def test_retries_skips_and_goes_on_and_pays_once():
    faults = {"1+1?": [(500, {})], "4+4?": [refusal(None, "Too long")]}

    def answer(body):
        return (faults.get(question(body)) or [solve(body)]).pop()

    with stand_in(answer) as (url, requests):
        first = generate(url)
        assert (first["right"], len(asked(requests))) == (5, 7)
        assert first["skipped"] == ["line 5: the server refused the request (HTTP 400: Too long)"]
        assert (generate(url)["right"], len(asked(requests))) == (6, 8)
        with pytest.raises(ValueError, match="top_logprobs=5"):
            generate(url, "--top-logprobs", 2)
    assert {t.settings["top_k"] for t in stepdiv.load("run")} == {5}
    assert KEY not in stored_text()


OF_A_ROW = {
    "Flagged": error(403, "Flagged"),
    "No image input": error(404, "No image input"),
    "Too large": (413, b"<h1>Too large</h1>"),
    "Bad input": (422, {"detail": [{"msg": "Bad input"}]}),
    "temperature": error(400, "Invalid prompt: 'What temperature and top_logprobs at most 2?'"),
    "Moderated": error(200, "Moderated", code=403),
    "Filtered": broken_off("error", error={"code": "content_filter", "message": "Filtered"}),
    "no log-probabilities": (200, {"choices": [{"message": {"content": "2"}, "logprobs": None}]}),
    "no choices": (200, {"choices": [None]}),
    "--samples": (
        200,
        {"choices": [chat_reply(["2"])["choices"][0] | {"index": i} for i in (0, 1)]},
    ),
    "content filter": broken_off("content_filter", logprobs=None),
}


@pytest.mark.parametrize("words", OF_A_ROW)
@pytest.mark.filterwarnings("error")
def test_rows_that_always_fail_stop_nothing_and_change_nothing(words):
    def answer(body):
        return OF_A_ROW[words] if question(body) < "5" else solve(body)

    with stand_in(answer) as (url, requests):
        for rows in (6, 6, 8):  # the second time, only such rows are left
            summary = generate(url, "--concurrency", 2, "--batch-size", 2, rows=rows)
            assert summary["right"] == rows - 5 and len(summary["skipped"]) == 5
    assert all(words in fault for fault in summary["skipped"])
    assert {(body["temperature"], body["top_logprobs"]) for body in requests} == {(0, 5)}


OUTAGES = {
    "Overloaded": error(503, "Overloaded"),
    "Slow down": error(429, "Slow down"),
    "Provider died": broken_off("error", error={"code": 502, "message": "Provider died"}),
    "Unscored": broken_off("error", logprobs=None, error={"message": "Unscored"}),
    "Upstream": error(200, "Upstream"),
    "abort": broken_off("abort"),
    "insufficient_system_resource": broken_off("insufficient_system_resource"),
    "not a chat completion": (200, b"<html>"),
    "no choice": (200, {"choices": []}),
    r"no balance for \[hidden\] today": (
        200,
        {"choices": None, "base_resp": {"status_msg": f"no balance for {KEY} today"}},
    ),
    "no connection": None,
}


@pytest.mark.parametrize("words", OUTAGES)
def test_an_outage_is_no_label_and_fails_the_run(words):
    failing = {"0+0?", "5+5?"}

    def answer(body):
        return OUTAGES[words] if question(body) in failing else solve(body)

    with stand_in(answer) as (url, requests):
        with pytest.raises(OSError, match=f"incomplete.* 2 of its requests.*{words}"):
            generate(url, "--retries", 0, "--concurrency", 1)
        assert saved() == ["p1", "p2", "p3", "p4"]
        failing.clear()
        assert (generate(url)["right"], len(asked(requests))) == (6, 8)


STILL_THINKING = broken_off(
    "length", message={"content": None, "reasoning_content": "Let me see"}, logprobs=None
)


def test_a_reply_cut_off_while_thinking_is_wrong_and_a_filtered_one_has_no_label():
    odd = {"0+0?": STILL_THINKING, "1+1?": broken_off("content_filter")}
    with stand_in(lambda body: odd.get(question(body)) or solve(body)) as (url, requests):
        for _ in range(2):
            summary = generate(url)
            assert (summary["right"], summary["wrong"], summary["skipped"]) == (4, 1, [])
    cut, filtered, *_ = traces = stepdiv.load("run")
    assert (cut.cut_off, cut.label, cut.meta["unscored_thinking"]) == (True, False, "Let me see")
    assert (filtered.finish_reason, filtered.label, len(requests)) == ("interrupted", None, 6)
    assert np.isnan(stepdiv.confidence(traces)).tolist() == [True] * 2 + [False] * 4
    assert "p0" in run("show", "run")
    for by in ("token", "step", "trace"):
        run("export", "run", "--by", by, "-o", f"{by}.csv")
        assert ("p0" in Path(f"{by}.csv").read_text()) == (by == "trace")
    run("report", "run", "-o", "run.html")
    assert "p0" in Path("run.html").read_text()


def test_replies_cut_off_while_thinking_do_not_hide_a_server_that_scores_nothing():
    def answer(body):
        is_cut = question(body) in ("0+0?", CONTROL)
        return STILL_THINKING if is_cut else OF_A_ROW["no log-probabilities"]

    with stand_in(answer) as (url, _), pytest.raises(OSError, match="no log-probabilities"):
        generate(url, "--concurrency", 1)


def test_a_failure_with_http_200_is_retried():
    faults = [broken_off("error"), OUTAGES["no choice"]]
    with stand_in(lambda body: (faults or [solve(body)]).pop()) as (url, requests):
        assert (generate(url, "--concurrency", 1)["right"], len(requests)) == (6, 8)


def test_a_lasting_outage_stops_the_run():
    def answer(body):
        return solve(body) if len(requests) < 3 else OUTAGES["Overloaded"]

    with stand_in(answer) as (url, requests), pytest.raises(OSError, match="Overloaded"):
        generate(url, "--retries", 0, "--concurrency", 1, rows=50)
    assert len(saved()) == 2 and len(requests) < 10
    with pytest.raises(OSError, match="no connection"):
        generate(f"http://127.0.0.1:{free_port()}/v1", "--retries", 0)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (429, "insufficient_quota", "quota is used up"),
        (200, "insufficient_quota", "quota is used up"),
        (402, None, "quota is used up"),
        (200, 402, "quota is used up"),
        (401, None, "does not accept the API key"),
        (400, None, "no request for the model"),
        (403, None, "no request for the model"),
        (404, None, "ends in /v1"),
    ],
)
@pytest.mark.parametrize("rows", [3, 40])
def test_a_spent_quota_is_final_and_what_was_paid_for_is_kept(status, code, said, rows):
    def answer(body):
        return solve(body) if len(requests) < 3 else error(status, f"Pay up, {KEY}", code=code)

    with stand_in(answer) as (url, requests), pytest.raises(OSError, match=said) as raised:
        generate(url, "--concurrency", 1, rows=rows)
    assert (len(asked(requests)), saved()) == (3, ["p0", "p1"])
    assert "Pay up, [hidden]" in str(raised.value)


def test_replies_that_were_open_when_the_quota_ran_out_are_kept():
    all_open, refused = threading.Barrier(3, timeout=30), threading.Event()

    def answer(body):
        all_open.wait()
        if question(body) == "0+0?":
            threading.Timer(0.2, refused.set).start()
            return error(402, "No credit")
        refused.wait()
        return solve(body)

    with stand_in(answer) as (url, _), pytest.raises(OSError, match="No credit"):
        generate(url, "--concurrency", 3)
    assert saved() == ["p1", "p2"]


@pytest.mark.parametrize(
    ("refuses", "status", "advice"),
    [
        (lambda body: "logprobs" in body, 400, "needs logprobs.*another --model"),
        (lambda body: "logprobs" in body, 403, "needs logprobs.*another --model"),
        (lambda body: body.get("top_logprobs", 0) > 5, 422, "set --top-logprobs 5$"),
        (lambda body: body.get("top_logprobs", 0) > 11, 400, "set --top-logprobs 11$"),
        (lambda body: "top_logprobs" in body, 400, "set --top-logprobs 0$"),
        (lambda body: body.get("max_tokens", 0) > 100, 400, "--max-new-tokens"),
        (lambda body: len(body["messages"]) > 1, 400, "--system"),
        (lambda body: "min_p" in body, 422, "--engine-arg"),
    ],
)
def test_a_refused_option_gives_one_message(refuses, status, advice):
    options = "--top-logprobs", 20, "--system", "Add.", "--engine-arg", "min_p=0.1"
    with (
        stand_in(lambda x: error(status, "Not so") if refuses(x) else solve(x)) as (url, requests),
        pytest.raises(OSError, match=f"HTTP {status}: Not so.*{advice}"),
    ):
        generate(url, *options, "--concurrency", 4, rows=40)
    assert len(asked(requests)) <= 4 and not saved()


def test_a_server_that_returns_no_logprobs_stops_the_run():
    with (
        stand_in(lambda _: OF_A_ROW["no log-probabilities"]) as (url, requests),
        pytest.raises(OSError, match="no log-probabilities"),
    ):
        generate(url, "--concurrency", 1)
    assert len(asked(requests)) == 1


def without_temperature(body):
    return error(400, "Only the default") if "temperature" in body else solve(body)


def test_sampling_that_the_server_refuses_from_the_start_is_recorded():
    with stand_in(without_temperature) as (url, _):
        for rows in (6, 8):
            with pytest.warns(UserWarning, match="refuses temperature=0.5.*Only the default"):
                assert (
                    generate(url, "--temperature", 0.5, "--top-p", 0.5, rows=rows)["right"] == rows
                )
    assert [trace.settings["sampling"] for trace in stepdiv.load("run")] == [{"top_p": 0.5}] * 8
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert manifest["replies"] == {"model": ["m"], "sampling": [{"top_p": 0.5}]}


@pytest.mark.parametrize(
    ("later", "said"), [(another_model, "model 'm'.*'other'"), (without_temperature, "sampling")]
)
@pytest.mark.filterwarnings("ignore:the server refuses")
def test_a_run_never_mixes_models_or_sampling(later, said):
    with stand_in(lambda body: solve(body) if len(requests) < 3 else later(body)) as (
        url,
        requests,
    ):
        for _ in ("within a command", "on resuming"):
            with pytest.raises(OSError, match=said):
                generate(url, "--concurrency", 1)
            assert saved() == ["p0", "p1"]


def test_ctrl_c_waits_for_no_slow_request_and_keeps_the_finished(with_ctrl_c):
    slow, over = threading.Semaphore(0), threading.Event()

    def answer(body):
        if question(body) not in ("3+3?", "36+36?"):
            return solve(body)
        slow.release()
        over.wait()

    with stand_in(answer) as (url, requests):
        command = [sys.executable, "-P", "-m", "stepdiv", "generate", *write(*sums(60))]
        command += ["--base-url", url, "--concurrency", "2"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert slow.acquire(timeout=120) and slow.acquire(timeout=120)
                process.send_signal(signal.SIGINT)
                said = process.communicate(timeout=60)[1]
            finally:
                process.kill()
                over.set()
    assert process.returncode == 130 and "the same command goes on" in said
    assert (len(saved()), len(requests)) == (35, 37)


@pytest.mark.parametrize(
    ("argument", "advice"), [("n=3", "--samples"), ("stream=true", "whole"), ("model=b", "--model")]
)
def test_a_field_that_a_run_cannot_honour_is_refused(argument, advice):
    with stand_in(solve) as (url, requests), pytest.raises(ValueError, match=advice):
        generate(url, "--engine-arg", argument)
    assert not requests


def test_sampling_stops_once_a_problem_is_settled():
    def answer(body):  # which never agrees with itself on the second problem
        unsure = question(body) == "1+1?"
        return (200, chat_reply([f"{len(requests)}"], 5)) if unsure else solve(body)

    def counts():
        return [*Counter(trace.group for trace in stepdiv.load("run")).values()]

    with stand_in(answer) as (url, requests):
        for confidence, expected in ((0.9, 3), (0.9, 3), (0.95, 4)):
            generate(url, "--samples", 6, "--until-settled", confidence, "--concurrency", 1)
            assert counts() == [expected, 6, *[expected] * 4] and len(requests) == sum(counts())


def test_rank_0_fails_for_an_outage_on_any_rank():
    both_asked, store = threading.Barrier(2, timeout=60), HashStore()

    def answer(body):
        if question(body) == CONTROL:
            return solve(body)
        both_asked.wait()
        return OUTAGES["Overloaded"]

    def fill(rank):
        tracking = {"steps": "line", "token_classes": {}, "thinking": None}
        config = RunConfig(
            "m", "server", tracking=tracking, sampling=Sampling(8), base_url=url, retries=0
        )
        ranks = TorchrunRanks(store, rank, 2)
        with ranks.heartbeat():
            loop = RunLoop(config, 1, ranks, print, lambda done, total: None)
            return loop.fill(Path("run"), partial(read_problems, "in.jsonl", {}, scoring=False))

    write(*sums(2))
    with stand_in(answer) as (url, _), ThreadPoolExecutor(2) as pool:
        first, _ = (pool.submit(fill, rank) for rank in range(2))
        with pytest.raises(OSError, match="failed on 2 of its requests"):
            first.result()


def test_a_run_takes_the_exact_traces_of_stepdiv_serve(monkeypatch):
    exact = toy.track(toy.encode("So\n2"))
    exact.end("stop")
    choice = {"index": 0, "message": {"content": exact.text}, "finish_reason": "stop"}

    def answer(body):
        return 200, {
            "choices": [choice | {"stepdiv": body.get("stepdiv") and Describer(None)(exact)}]
        }

    monkeypatch.setattr("stepdiv.hosts.client.Client.get", lambda *_: {"settings": exact.settings})
    Path("one.csv").write_text("question,answer\n1+1,2\n")
    with stand_in(answer) as (url, _):
        run("generate", "one.csv", "--base-url", url, "--model", "m", "-o", "run")
    (trace,) = stepdiv.load("run")
    assert trace.label and np.array_equal(trace.tokens["entropy"], exact.tokens["entropy"])
