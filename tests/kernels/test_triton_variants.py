"""How often a recording makes Triton compile. The interpreter runs it, and Triton is asked."""

from types import SimpleNamespace

import pytest
import tiny
import torch
import toy
import triton
import vllm_stand_in
from triton.backends.compiler import GPUTarget

import stepdiv
from stepdiv.core.ops import backend_triton
from stepdiv.vllm import engine_arguments, generate

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.fixture
def variants(monkeypatch, quick_interpreter):
    """Each kernel's name with Triton's key, for every compile that a card would have needed."""
    found, compilable, run = set(), {}, backend_triton._run
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )

    def note(key, fn, **details):
        found.add((fn.name, key))
        return True  # which skips the compile

    def ask_and_run(kernel, grid, device, options, *arguments):
        if kernel not in compilable:
            given = {name: value for name, value in kernel.kwargs.items() if "specialize" in name}
            compilable[kernel] = triton.runtime.JITFunction(kernel.fn, **given)
        compilable[kernel].warmup(*arguments, grid=grid, enable_fp_fusion=True)
        run(kernel, grid, device, options, *arguments)

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    monkeypatch.setattr(backend_triton, "_run", ask_and_run)
    return found


def names(variants):
    return sorted(name.rpartition(".")[2] for name, _ in variants)


KERNELS = ["advance", "compare_pairs", "log_normalise", "slice_normalisers"]


def test_generate(variants):
    model, tokenizer = tiny.model(vocab_size=304), tiny.tokenizer()
    with stepdiv.record(model, tokenizer, steps=1, confidence_k=2, backend="triton") as recording:
        for batch in (["ab"], ["c", "de"]):
            inputs = tokenizer(batch, return_tensors="pt", padding=True, padding_side="left")
            model.generate(**inputs, max_new_tokens=3)
    assert max(trace.n_steps for trace in recording.traces) > 1
    assert names(variants) == KERNELS


def test_every_form_of_call(variants):
    """The logits are cut to an odd width, and are views that start anywhere."""
    tracker = stepdiv.Tracker(toy.tokenizer(), width=299, backend="triton")
    logits, (a, b) = toy.logits_for("abc", width=304).bfloat16(), toy.encode("a\n")
    tracker.update(logits[:1], [a])
    tracker.update(logits[1:], torch.tensor([[0, b], [0, a]])[:, 1], include=[True, False])
    tracker.observe(logits[2:], rows=[0])
    tracker.commit([a], rows=[0])
    tracker.update(logits[:1], [a], rows=[1], new_step=[True])
    assert tracker.finish()[0].n_steps == 2
    assert names(variants) == KERNELS


def test_vllm_compiles_nothing_after_it_has_started(variants, monkeypatch):
    vllm_stand_in.install(monkeypatch)
    llm = vllm_stand_in.LLM(**engine_arguments(backend="triton", max_rows=2))
    assert names(variants) == KERNELS
    (trace,) = generate(llm, ["a prompt|a\nb"], vllm_stand_in.SamplingParams(max_tokens=3))
    assert trace.n_steps == 2
    assert names(variants) == KERNELS
