"""A real llama.cpp server, on loopback, against `score`. It needs `llama-server` on PATH."""

import shutil
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import real
from commands import run, write
from gguf_files import write_gguf
from servers import free_port, started

import stepdiv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server"),
]
ROWS = [
    {"question": "What is 12 + 30?", "answer": 42},
    {"question": "List two fruits, one a line."},
]


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    write_gguf(*real.load(), path := tmp_path_factory.mktemp("llama") / "model.gguf")
    return path


@contextmanager
def serving(model_file, *options):
    port = free_port()
    command = ["llama-server", "-m", model_file, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", "1024", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--offline"]
    with started([*command, *options], model_file.with_name(f"{port}.log"), "listening on"):
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def url(model_file):
    with serving(model_file) as url:
        yield url


def scored(trace):
    prompt = [{"role": "user", "content": trace.meta["question"]}]
    return stepdiv.score(*real.load(), [prompt], [trace.token_ids], confidence_k=20)[0]


def test_a_run_has_the_numbers_of_score(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("generate", *write(*ROWS), "--base-url", url, "--max-new-tokens", 30)["traces"] == 2
    for trace in stepdiv.load("run"):
        exact = scored(trace)
        assert trace.steps["text"] == exact.steps["text"]
        for name in ("logprob", "max_logprob", "margin", "top_k_confidence"):
            np.testing.assert_allclose(trace.tokens[name], exact.tokens[name], atol=1e-3)
        assert (trace.tokens["top_k_entropy"] <= exact.tokens["entropy"] + 1e-3).all()


def test_tokens_from_a_draft_model_are_unknown(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(model_file, "-md", model_file, "--spec-type", "draft-simple", "-td", "1") as url:
        run("generate", *write(*ROWS), "--base-url", url, "--max-new-tokens", 30)
    for trace in stepdiv.load("run"):
        exact, logprob = scored(trace), trace.tokens["logprob"]
        known = ~np.isnan(logprob)
        assert trace.text == exact.text and 0 < known.sum() < len(known)
        np.testing.assert_allclose(logprob[known], exact.tokens["logprob"][known], atol=1e-3)


def test_a_prompt_past_the_context_is_skipped_and_another_model_refused(
    url, model_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command = "generate", *write({"question": "one two " * 2000}, *ROWS), "--max-new-tokens", 4
    summary = run(*command, "--base-url", url, "--limit", 2)
    assert summary["traces"] == 1 and "context size" in summary["skipped"][0]
    with serving(model_file, "--alias", "other") as url, pytest.raises(OSError, match="'other'"):
        run(*command, "--base-url", url)


def test_streams_and_completions_through_the_sdk(url):
    client, options = (
        openai.OpenAI(base_url=url, api_key="none"),
        {"model": "m", "max_tokens": 8, "temperature": 0},
    )
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 5}
    whole, streamed = (
        stepdiv.from_completion(client.chat.completions.create(**options, **chat, stream=stream))[0]
        for stream in (False, True)
    )
    np.testing.assert_allclose(
        whole.tokens["top_k_entropy"], streamed.tokens["top_k_entropy"], atol=1e-3
    )
    (trace,) = stepdiv.from_completion(
        client.completions.create(**options, prompt="One, two,", logprobs=3)
    )
    (exact,) = stepdiv.score(*real.load(), ["One, two,"], [trace.token_ids])
    np.testing.assert_allclose(trace.tokens["logprob"], exact.tokens["logprob"], atol=1e-3)
