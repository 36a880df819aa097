"""Losses from hidden states, forward and backward: their time, and the memory that they add."""

import ctypes
import os
from functools import partial

import peers
import pytest
import torch
from memory import peak_mb
from racing import BACKENDS, Whole
from sizes import CHECKED_ROWS, DEVICE, DTYPES, GPU, HEADLINE, TINY

import stepdiv

SMALL_HEAD = (150, 32, HEADLINE) if TINY else (2048, 576, HEADLINE)
SHAPES = [(*SMALL_HEAD, dtype) for dtype in DTYPES]
SHAPES += [(4096, 3584, 152_064, "bf16")] * (GPU and not TINY)  # Qwen2.5-7B's head
TOP_K = 20

# As a share of the largest gradient. The logits are rounded to the dtype before any kernel runs.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.1}


@pytest.fixture(autouse=True)
def memory_is_given_back():
    """Where freed blocks stay in the heap, eager's logits leave holes that outgrow 20 GB."""
    mmap_max, usual = -4, 65_536  # glibc's
    ctypes.CDLL(None).mallopt(mmap_max, usual)
    yield
    ctypes.CDLL(None).mallopt(mmap_max, int(os.environ.get("MALLOC_MMAP_MAX_", usual)))


def our_cross_entropy(hidden, weight, tokens, backend):
    return -stepdiv.linear_token_stats(hidden, weight, tokens, backend=backend).logprob.mean()


def top_k_loss(logprobs):
    """Distillation from a teacher whose top k are equally likely."""
    return -logprobs.mean()


def our_top_k(hidden, weight, ids, backend):
    return top_k_loss(stepdiv.linear_logprobs(hidden, weight, ids, backend=backend))


def eager_top_k(hidden, weight, ids):
    logits = hidden @ weight.T
    wide = torch.promote_types(logits.dtype, torch.float32)
    return top_k_loss(logits.log_softmax(-1, dtype=wide).gather(-1, ids))


def our_js(hidden, weight, *teacher, backend):
    found = stepdiv.linear_divergences(*teacher, hidden, weight, measures=("js",), backend=backend)
    return found.js.mean()


LOSSES = {
    "linear_token_stats": (our_cross_entropy, peers.for_linear_cross_entropy()),
    "linear_logprobs": (our_top_k, {"eager": lambda: eager_top_k}),
    "linear_divergences": (our_js, peers.for_linear_js()),
}


def gradients(loss, hidden, weight, *others):
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(loss(*leaves, *others), leaves)


def inputs_for(op, rows, size, width, dtype):
    """The logits' standard deviation is 4, so a few entries hold most of a row's probability."""
    random = torch.Generator(DEVICE).manual_seed(0)
    normal = partial(torch.randn, generator=random, device=DEVICE)
    hidden, weight = normal(rows, size), normal(width, size).mul_(4 / size**0.5).to(dtype)
    if op == "linear_token_stats":
        others = [torch.randint(width, (rows,), generator=random, device=DEVICE)]
    elif op == "linear_logprobs":
        others = [torch.randint(width, (rows, TOP_K), generator=random, device=DEVICE)]
    else:
        others = [(0.9 * hidden + 0.3 * normal(rows, size)).to(dtype), weight.clone()]
    return hidden.to(dtype), weight, *others


def exact_gradient(formula, inputs):
    """By the first hidden states, in float64. The losses are means over the tokens."""
    first = [x if i % 2 else x[:CHECKED_ROWS] for i, x in enumerate(inputs)]  # odd ones are weights
    hidden, *others = (x.double() if x.is_floating_point() else x for x in first)
    loss = formula(hidden.requires_grad_(), *others) * CHECKED_ROWS / len(inputs[0])
    return torch.autograd.grad(loss, hidden)[0]


@pytest.mark.headline
@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize(("rows", "size", "width", "dtype"), SHAPES)
def test_linear(race, op, rows, size, width, dtype):
    inputs, (own, makers) = inputs_for(op, rows, size, width, DTYPES[dtype]), LOSSES[op]
    expected = exact_gradient(makers["eager"](), inputs)

    def enter(make, checked):
        work, found = partial(gradients, make(), *inputs), []
        if GPU:
            work()  # kernels are compiled, and cuBLAS takes its workspace
        peak = peak_mb(lambda: found.extend(work())) - sum(x.nbytes for x in found) / 1e6
        error = ((found[0][:CHECKED_ROWS] - expected).abs().max() / expected.abs().max()).item()
        assert not checked or error <= TOLERANCES[dtype]
        return Whole(work, peak_mb=peak, error=error)

    ours = {f"stepdiv {b}": lambda b=b: partial(own, backend=b) for b in BACKENDS}
    race(
        {name: partial(enter, make, checked=True) for name, make in ours.items()},
        {name: partial(enter, make, checked=False) for name, make in makers.items()},
        rounds=5 if GPU else 1,  # a turn takes a CPU tens of seconds
        op=op,
        width=width,
        hidden=size,
        rows=rows,
        dtype=dtype,
    )
