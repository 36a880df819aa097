"""The ops as PyTorch sees them: autograd, the compiler, tracers and CUDA graphs."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile

import stepdiv
from stepdiv.core.ops import dispatch, gradients
from stepdiv.core.ops.layout import MEASURES, PLAIN_PAIR, STATS
from stepdiv.core.ops.samples import peaked_logits

OPS = torch.ops.stepdiv
TOKENS = torch.tensor([[3, -100, 0], [39, 1, 1]])
BY_ROW = (torch.tensor([[0.5], [2.0]]), TOKENS > 0)


def leaf(*shape, seed=0, dtype=torch.float32):
    return (peaked_logits(*shape or (2, 3, 40), seed=seed) / 3).to(dtype).requires_grad_()


def loss(p, q, tokens, backend="auto"):
    stats = stepdiv.token_stats(p, tokens, temperature=0.7, confidence_k=3, backend=backend)
    d = stepdiv.divergences(p[:, :-1], q[:, 1:], backend=backend)
    total = (stats.logprob + stats.margin + stepdiv.self_certainty(q, backend=backend)).sum()
    by_row = {"temperature": tokens.abs() / 50 + 0.5, "mask": tokens != 3, "backend": backend}
    total += stepdiv.logprobs(q, tokens[..., None], **by_row).sum()
    total += stepdiv.divergences(p, q, measures=["js"], beta=0.2, **by_row).js.sum()
    return total + d.js.sum() + stepdiv.pairwise_divergences(q, backend=backend).kl.sum()


def value_and_gradients(function, p, q, tokens):
    value = function(p, q, tokens)
    return value, *torch.autograd.grad(value, [p, q])


def forward_calls():
    yield OPS.token_stats, (leaf().transpose(0, 1), TOKENS.T, 0.7, 3)
    yield OPS.divergences, (leaf(dtype=torch.bfloat16), leaf(seed=1).detach())
    yield OPS.pairwise_divergences, (leaf(),)
    yield OPS.logprobs, (leaf(), TOKENS[..., None].repeat(1, 1, 2), 1.0, "auto", *BY_ROW)
    yield OPS.divergences, (leaf(), leaf(seed=1), "auto", ["js"], 1.0, 0.2, *BY_ROW)
    yield OPS.entropy, (leaf(40),)
    yield OPS.self_certainty, (leaf()[:, :0], 2.0)


def backward_calls():
    x, ones = leaf().detach().transpose(0, 1), torch.ones(3, 2)
    saved = OPS.token_stats(x)[-1]
    yield OPS._token_stats_backward, (x, None, saved, [ones, None] * 4, 1.0, 0, "auto")
    saved = OPS.divergences(x, -x)[-1]
    yield OPS._divergences_backward, (x, -x, saved, [ones, None] * 3, [False, True], "auto")
    yield OPS._pairwise_divergences_backward, (x, [torch.ones(3, 2, 2), None] * 3, "auto")


@pytest.mark.parametrize("calls", [forward_calls, backward_calls])
def test_opcheck(calls):
    for op, arguments in calls():
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiles_as_one_graph_for_every_size(compiler):
    compiled = torch.compile(loss, backend=compiler, fullgraph=True, dynamic=True)
    for length, stance in ((3, "default"), (5, "fail_on_recompile")):
        given = leaf(2, length, 40), leaf(2, length, 40, seed=1), torch.full((2, length), 7)
        with torch.compiler.set_stance(stance):
            got = value_and_gradients(compiled, *given)
        torch.testing.assert_close(got, value_and_gradients(loss, *given))
    with pytest.raises(ValueError, match="token id 40"):
        compiled(*given[:2], given[2] + 33)


def test_compiles_without_gradients_and_returns_every_field():
    x = leaf().detach()
    got = torch.compile(stepdiv.token_stats, backend="aot_eager", fullgraph=True)(x, TOKENS)
    want = stepdiv.token_stats(x, TOKENS)
    assert all(torch.equal(getattr(got, name), getattr(want, name)) for name in STATS[:-1])
    assert got.top_k_confidence is None


def test_a_tracer_records_the_op_and_not_its_result():
    x = leaf().detach()
    traced = make_fx(lambda logits: stepdiv.entropy(logits))(x)
    assert torch.equal(traced(2 * x), stepdiv.entropy(2 * x))


def test_the_ops_give_the_plain_calls_bits_in_its_order():
    p, q = leaf(), leaf(seed=1)
    with torch.no_grad():
        stats, d = stepdiv.token_stats(p, TOKENS, confidence_k=2), stepdiv.divergences(p, q)
    plain = [getattr(stats, name) for name in STATS] + [getattr(d, name) for name in MEASURES]
    got = OPS.token_stats(p, TOKENS, confidence_k=2)[:-1] + OPS.divergences(p, q)[:-1]
    assert torch.equal(torch.stack(got), torch.stack(plain))
    assert torch.equal(OPS.self_certainty(p), stats.self_certainty)


def test_the_ops_check_their_own_arguments():
    x = leaf().detach()
    saved, ones = OPS.token_stats(x)[-1], [torch.ones(2, 3)] * 8
    with pytest.raises(ValueError, match="one entry for each row"):
        OPS.token_stats(x, TOKENS[0])
    with pytest.raises(ValueError, match="same shape"):
        OPS.divergences(x, x[0])
    for wrong in ((saved[0], ones), (saved, ones[1:]), (saved, [ones[0].half()] * 8)):
        with pytest.raises(ValueError, match="backward pass needs"):
            OPS._token_stats_backward(x, None, *wrong, 1.0, 0, "auto")


@pytest.mark.parametrize(
    ("op", "field"),
    [
        (stepdiv.token_stats, "entropy"),
        (lambda x: stepdiv.divergences(x.detach().flip(0), x), "js"),
        (stepdiv.pairwise_divergences, "js"),
    ],
)
def test_other_derivatives_are_refused(op, field):
    x = leaf()
    (gradient,) = torch.autograd.grad(getattr(op(x), field).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        (gradient.square().sum() + x.sum()).backward()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        op(forward_ad.make_dual(x.detach(), x.detach()))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        OPS.entropy(forward_ad.make_dual(x.detach(), x.detach()))


def test_results_may_be_changed_in_place_and_logits_may_not():
    x = leaf()
    logits = x * 1
    entropy = stepdiv.entropy(logits)
    entropy[0] = 0
    (got,) = torch.autograd.grad(entropy.sum(), x, retain_graph=True)
    assert torch.equal(got, torch.autograd.grad(stepdiv.entropy(x[1]).sum(), x)[0])
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        entropy.sum().backward()


def test_a_subclass_keeps_its_gradient():
    class Mine(torch.Tensor):
        pass

    x = leaf()
    got = torch.autograd.grad(stepdiv.entropy(x.as_subclass(Mine)).sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(stepdiv.entropy(x).sum(), x))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, :-1]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_as_large_as_the_logits_is_allocated_but_the_gradient(view, dtype):
    p, q = (view(leaf(3, 4, 5000, seed=seed, dtype=dtype)).detach() for seed in (0, 1))
    tokens = torch.zeros(p.shape[:-1], dtype=torch.int64)
    for function in (
        lambda: stepdiv.token_stats(p, tokens).logprob,
        lambda: stepdiv.divergences(q, p).js,
    ):
        p.requires_grad_().grad = None
        with profile(profile_memory=True) as events:
            torch.autograd.grad(function().sum(), p)
        sizes = [
            e.nbytes() for e in events.profiler.kineto_results.events() if e.name() == "[memory]"
        ]
        assert [size for size in sizes if size >= 5000] == [p.nbytes]


def test_no_backward_pass_reads_a_value_on_the_host():
    """That would wait for a GPU, and fail in a CUDA graph. A meta tensor has none to read."""
    x, ones = torch.empty(2, 3, 40, device="meta")[:, 1:], torch.empty(2, 2, device="meta")
    backend, tokens = dispatch.choose("torch", x), torch.zeros(4, dtype=torch.int64, device="meta")
    found = [
        gradients.of_stats(backend, x, tokens, 1.0, 3, ones, [ones] * 8),
        *gradients.of_divergences(backend, x, x, ones, [ones] * 6, [True, True], PLAIN_PAIR),
    ]
    assert [each.shape for each in found] == [x.shape] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_forward_and_backward_replay_in_a_cuda_graph(on):
    if on.device != "cuda":
        pytest.skip("is for the GPU backends")

    def step(p, q):
        leaves = (each.detach().requires_grad_() for each in (p, q))
        return value_and_gradients(lambda *x: loss(*x, backend=on.backend), *leaves, tokens)

    p, q, tokens = on(leaf().detach()), on(leaf(seed=1).detach()), on(TOKENS)
    expected, graph = step(2 * p, q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(p, q)
    p *= 2
    graph.replay()
    torch.testing.assert_close(result, expected)
