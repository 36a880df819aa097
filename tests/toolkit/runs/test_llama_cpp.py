"""A real llama.cpp server, on loopback, against `score`. It needs `llama-server` on PATH."""

import shutil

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
def url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    write_gguf(*real.load(), folder / "model.gguf")
    command = [
        "llama-server",
        "-m",
        folder / "model.gguf",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["-c", "1024", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--offline"]
    with started(command, folder / "log", "listening on"):
        yield f"http://127.0.0.1:{port}/v1"


def test_a_run_has_the_numbers_of_score(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("generate", *write(*ROWS), "--base-url", url, "--max-new-tokens", 30)["traces"] == 2
    for trace in stepdiv.load("run"):
        prompt = [{"role": "user", "content": trace.meta["question"]}]
        (exact,) = stepdiv.score(*real.load(), [prompt], [trace.token_ids], confidence_k=20)
        assert trace.steps["text"] == exact.steps["text"]
        for name in ("logprob", "max_logprob", "margin", "top_k_confidence"):
            np.testing.assert_allclose(trace.tokens[name], exact.tokens[name], atol=1e-3)
        assert (trace.tokens["top_k_entropy"] <= exact.tokens["entropy"] + 1e-3).all()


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
