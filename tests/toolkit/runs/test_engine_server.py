"""`generate --base-url`, and what the client does for reasoning models. All on loopback."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from commands import run, sums, write
from servers import chat_reply, free_port, stand_in

import stepdiv
from stepdiv import estimators as e

KEY = "sk-made-up-for-this-test"
QUOTA = 429, {"error": {"code": "insufficient_quota", "message": f"Pay, {KEY}"}}


@pytest.fixture(autouse=True)
def with_a_key(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def solve(body):
    term = int(body["messages"][0]["content"].partition("+")[0])
    return 200, chat_reply(["So", f" {2 * term}"], body.get("top_logprobs", 0))


def refusal(param, message):
    return 400, {"error": {"param": param, "message": message}}


def generate(url, *options):
    return run("generate", *write(*sums(6)), "--base-url", url, "--top-logprobs", 5, *options)


def test_retries_skips_and_goes_on_and_pays_once():
    faults = {"1+1?": [(500, {})], "4+4?": [refusal(None, "Too long")]}

    def answer(body):
        return (faults.get(body["messages"][0]["content"]) or [solve(body)]).pop()

    with stand_in(answer) as (url, requests):
        first = generate(url)
        assert (first["right"], len(requests)) == (5, 7)
        assert first["skipped"] == ["line 5: the server refused the request (HTTP 400)"]
        assert (generate(url)["right"], len(requests)) == (6, 8)
        with pytest.raises(ValueError, match="top_logprobs=5"):
            generate(url, "--top-logprobs", 2)
    assert {t.settings["top_k"] for t in stepdiv.load("run")} == {5}
    assert not any(KEY.encode() in path.read_bytes() for path in Path("run").iterdir())


def test_a_spent_quota_is_final_and_what_was_paid_for_is_kept():
    with (
        stand_in(lambda body: solve(body) if len(requests) < 3 else QUOTA) as (url, requests),
        pytest.raises(OSError, match="quota is used up") as raised,
    ):
        generate(url, "--concurrency", 1, "--batch-size", 4)
    assert (len(requests), len(stepdiv.load("run"))) == (3, 2) and KEY not in str(raised.value)


def test_a_server_that_cannot_serve_stops_the_run():
    with pytest.raises(OSError, match="no connection"):
        generate(f"http://127.0.0.1:{free_port()}/v1", "--retries", 0)
    with (
        stand_in(lambda _: (200, {"choices": [{"message": {"content": "2"}}]})) as (url, requests),
        pytest.raises(OSError, match="no log-probabilities"),
    ):
        generate(url, "--concurrency", 1)
    assert len(requests) == 1


def reasoning_model(body):
    """It refuses what hosted ones do, and thinks for 300 tokens."""
    if "max_tokens" in body:
        return refusal("max_tokens", "Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return refusal("temperature", "Only the default (1) is supported.")
    if body.get("top_logprobs", 0) > 8:
        return refusal(None, "top_logprobs must be less than or equal to 8")
    thought = ["A", " confidence", " of", " 0", " would", " be", " harsh"]
    if body["max_completion_tokens"] < 300:
        return 200, chat_reply(
            thought, finish_reason="length", content="", reasoning="".join(thought)
        )
    reply = chat_reply(
        [*thought, "</think>", "\n", "Yes"], content="Confidence: 80", reasoning="".join(thought)
    )
    reply["choices"][0]["logprobs"]["content"][-1]["top_logprobs"] = [
        {"token": "Yes", "logprob": np.log(0.6)},
        {"token": "No", "logprob": np.log(0.2)},
    ]
    return 200, reply


def test_an_endpoint_learns_what_a_reasoning_model_takes():
    cases = [e.Case(question, ["4"]) for question in ("2 + 2?", "1 + 3?")]
    with stand_in(reasoning_model) as (url, requests):
        model = e.Endpoint("m", base_url=url, workers=1, extra_body={"reasoning_effort": "low"})
        with pytest.warns(UserWarning, match="refuses temperature"):
            assert e.Verbalized(model).whole(cases).tolist() == [0.8, 0.8]
        assert len(requests) == 5 and requests[-1]["reasoning_effort"] == "low"
        assert e.Judge(model, verdict="choice").whole(cases) == pytest.approx([0.75, 0.75])
        assert requests[-1]["top_logprobs"] == 8


@pytest.mark.parametrize(
    ("text", "expected"), [("A confidence of 0 would be", np.nan), ("Confidence: 70\nAs 2", 0.7)]
)
@pytest.mark.filterwarnings("ignore:.*cut off before")
def test_a_reply_that_is_cut_off_is_no_confidence_of_zero(text, expected):
    with stand_in(lambda _: (200, chat_reply([text], finish_reason="length"))) as (url, _):
        found = e.Verbalized(e.Endpoint("m", base_url=url)).whole([e.Case("2 + 2?", ["4"])])
    np.testing.assert_equal(found, [expected])


def test_sampling_stops_once_a_problem_is_settled():
    def answer(body):  # which never agrees with itself on the second problem
        unsure = body["messages"][0]["content"] == "1+1?"
        return (200, chat_reply([f"{len(requests)}"], 5)) if unsure else solve(body)

    def counts():
        return [*Counter(trace.group for trace in stepdiv.load("run")).values()]

    with stand_in(answer) as (url, requests):
        for confidence, expected in ((0.9, 3), (0.9, 3), (0.95, 4)):
            generate(url, "--samples", 6, "--until-settled", confidence, "--concurrency", 1)
            assert counts() == [expected, 6, *[expected] * 4] and len(requests) == sum(counts())
