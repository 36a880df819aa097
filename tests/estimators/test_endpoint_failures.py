"""Whose failure it is, and where a key goes. Every server is a stand-in on loopback."""

import gc
import json
import logging
from pathlib import Path

import pytest
from commands import run
from servers import chat_reply, stand_in

from stepdiv import estimators as e

KEY, OTHER_KEY = "sk-made-up-for-endpoints", "another-made-up-0123"


@pytest.fixture(autouse=True)
def with_a_key(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    gc.collect()  # of the last test's endpoints


def sure(body):
    return 200, chat_reply(["Confidence: 80"])


def keys(requests):
    return {body.authorization.removeprefix("Bearer ") for body in requests}


def test_the_environments_key_goes_to_one_server():
    def locked(body):
        return sure(body) if OTHER_KEY in body.authorization else (401, {"error": "Who?"})

    with stand_in(sure) as (url, first), stand_in(locked) as (other_url, second):
        models = [e.Endpoint(name, base_url=url) for name in "ab"]
        models.append(e.Endpoint("c", base_url=other_url, api_key=OTHER_KEY))
        assert [model.write(["Hi"]) for model in models] == [["Confidence: 80"]] * 3
        with pytest.raises(ValueError, match=r"Who\?.*api_key="):
            e.Endpoint("d", base_url=other_url).write(["Hi"])
    assert (keys(first), keys(second)) == ({KEY}, {OTHER_KEY, "none"})


@pytest.mark.parametrize("judge_key", [None, OTHER_KEY])
def test_a_study_gives_each_server_its_own_key_and_stores_none(judge_key, monkeypatch):
    def echoing(body):
        echo = {"error": {"message": f"No: {body.authorization} {body.path}"}}
        return (403, echo) if "Q3" in str(body) else sure(body)

    if judge_key:
        monkeypatch.setenv("JUDGE_API_KEY", judge_key)
    rows = [{"problem": f"Q{i}", "steps": ["a", "b"], "label": i % 2 - 1} for i in range(6)]
    Path("s.json").write_text(json.dumps(rows))
    command = "study", "steps", "s.json", "-o", "out", "-e", "judge", "-e", "verbalized", "--json"
    with stand_in(echoing) as (url, first), stand_in(echoing) as (judge_url, second):
        servers = "--base-url", f"{url}?key=in-the-query", "--judge-url", judge_url
        result = run(*command, "--model", "m", "--judge-model", "j", *servers)
    assert (keys(first), keys(second)) == ({KEY}, {judge_key or "none"})
    assert "HTTP 403: No: Bearer [hidden]" in str(result)
    stored = "".join(path.read_text("latin-1") for path in Path("out").iterdir())
    assert not any(key in f"{result}{stored}" for key in (KEY, OTHER_KEY, "in-the-query"))


def test_a_password_in_the_address_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with stand_in(sure) as (url, requests):
        e.Endpoint("m", base_url=url.replace("//", f"//me:{OTHER_KEY}@")).write(["Hi"])
    assert requests[0].authorization.startswith("Basic ") and OTHER_KEY not in caplog.text


def test_a_reply_that_broke_off_is_missing_and_not_cached():
    replies = [sure(None), (200, chat_reply(["Confidence: 8"], finish_reason="error"))]
    with stand_in(lambda _: replies.pop()) as (url, _):
        model = e.Endpoint("m", base_url=url, retries=0)
        assert "HTTP 200" in model.write(["Hi"])[0].reason
        assert model.write(["Hi"]) == ["Confidence: 80"]


def test_refused_logprobs_are_missing_and_the_rest_goes_on():
    def answer(body):
        return (403, {"error": "Not allowed"}) if "logprobs" in body else sure(body)

    with stand_in(answer) as (url, _):
        model = e.Endpoint("m", base_url=url)
        (reason,) = {each.reason for each in model.choose([*"abcdefgh"], ["Yes", "No"])}
        assert "no log-probabilities" in reason and "Not allowed" in reason
        assert model.write(["Hi"]) == ["Confidence: 80"]
