"""`generate` alone, with stepdiv, and with the same numbers from `output_logits=True`."""

import statistics
import time

import made_up
import peers
import pytest
import torch
from memory import peak_mb
from racing import wait
from sizes import DEVICE, GPU, HEADLINE, TINY
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepdiv
from stepdiv.hosts.hooks import Call

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 8 if TINY else 128 if GPU else 64


@pytest.fixture(scope="module")
def host(pytestconfig):
    name, dtype = pytestconfig.getoption("--model"), pytestconfig.getoption("--model-dtype")
    if name is None and (GPU or TINY):
        small = {"hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 1}
        model = made_up.qwen_7b_shape(**small | {"vocab_size": HEADLINE} if TINY else {})
        return "Qwen2.5-7B's shape", model, made_up.tokenizer_of(model.config.vocab_size)
    name = name or SMALL
    if dtype == "auto":
        dtype = "bfloat16" if GPU else "float32"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(DEVICE)
    return name, model, AutoTokenizer.from_pretrained(name)


@pytest.fixture
def inside(monkeypatch):
    """The host's seconds in stepdiv's hooks: too few to be seen in a difference of two runs."""
    seconds = []

    def timed(method):
        def run(*arguments):
            started = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - started)
            return result

        return run

    for name in ("__call__", "finish"):
        monkeypatch.setattr(Call, name, timed(getattr(Call, name)))
    return seconds


def afterwards(output, lengths):
    """Token statistics, CSD and SFC by the plain formulas. The step boundaries come free."""
    entropies = torch.stack([peers.stats(logits)["entropy"] for logits in output.logits], 1)
    for row, own in enumerate(lengths):
        p = torch.stack([logits[row] for logits in output.logits]).softmax(-1)
        steps = torch.stack([step.mean(0) for step in p.split(own)]).log()
        peers.divergences(steps[:-1], steps[1:])
        peers.divergences(steps[:-1], steps[-1:])
    return entropies.cpu()


@pytest.mark.headline
@pytest.mark.parametrize("rows", [1, 64 if GPU else 16], ids=["one_row", "batch"])
def test_generate(benchmark, results, pytestconfig, host, inside, rows):
    name, model, tokenizer = host
    backend, rounds = pytestconfig.getoption("--backend"), pytestconfig.getoption("--rounds")
    tokens = pytestconfig.getoption("--new-tokens") or TOKENS
    if tokenizer.chat_template is None:
        ids = torch.arange(rows * 32, device=DEVICE).view(rows, 32)
    else:
        asked = [f"What is {12 + i} times 34? Show each step." for i in range(rows)]
        chats = [[{"role": "user", "content": question}] for question in asked]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
        ids = ids["input_ids"].to(DEVICE)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    options["attention_mask"] = torch.ones_like(ids)

    def recorded():
        with stepdiv.record(model, tokenizer, backend=backend) as recording:
            model.generate(ids, **options)
        return recording.traces

    def kept():
        output = model.generate(ids, **options, output_logits=True, return_dict_in_generate=True)
        return afterwards(output, [trace.steps["length"].tolist() for trace in traces])

    traces = recorded()
    assert kept()[0].numpy() == pytest.approx(traces[0].tokens["entropy"], abs=1e-3)
    ways = {"plain": lambda: model.generate(ids, **options), "output_logits": kept}
    ways["stepdiv"] = recorded
    seconds, peaks = {way: [] for way in ways}, {way: [] for way in ways}
    inside.clear()

    def turn(way):
        def work():
            started = time.perf_counter()
            ways[way]()
            wait()
            seconds[way].append(time.perf_counter() - started)

        peaks[way].append(peak_mb(work))

    def the_others():
        turn("plain")
        turn("output_logits")

    benchmark.pedantic(turn, setup=lambda: the_others() or (("stepdiv",), {}), rounds=rounds)
    contenders = {
        way: {
            "tokens_per_s": rows * tokens / statistics.median(seconds[way]),
            "seconds": seconds[way],
            "peak_mb": statistics.median(peaks[way]),
        }
        for way in ways
    }
    results.add(
        {
            "op": "generate",
            "model": name,
            "dtype": str(model.dtype).removeprefix("torch."),
            "backend": backend,
            "rows": rows,
            "tokens": tokens,
            "steps": statistics.mean(trace.n_steps for trace in traces),
            "share_in_stepdiv": sum(inside) / sum(seconds["stepdiv"]),
            "contenders": contenders,
        }
    )
