"""A real llama.cpp server, on loopback, against `score`. It needs `llama-server` on PATH."""

import json
import shutil

import gguf
import numpy as np
import openai
import pytest
import real
from commands import run, write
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


def write_gguf(path):
    model, tokenizer = real.load()
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    file.add_token_types(
        [3 if i in tokenizer.added_tokens_decoder else 1 for i in range(len(tokenizer))]
    )
    file.add_token_merges(
        [*map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])]
    )
    file.add_eos_token_id(tokenizer.eos_token_id)
    file.add_add_bos_token(False)
    file.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            weights = (
                weights.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        file.add_tensor(names.get_name(name, [".weight"]), weights.detach().cpu().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    write_gguf(folder / "model.gguf")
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
