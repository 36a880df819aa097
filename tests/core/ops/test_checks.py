import ctypes
import importlib
from math import inf, nan

import pytest
import torch
from checking import assert_close, check_stats

import stepdiv
from stepdiv import _cpu
from stepdiv.core.ops import backend_cpu, dispatch, reference
from stepdiv.core.ops.rows import as_rows
from stepdiv.core.ops.samples import peaked_logits

X = torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": [1.0, 2.0]}, "must be a torch.Tensor, got list"),
        ({"logits": X.double()}, "got torch.float64"),
        ({"logits": X.to_sparse()}, "dense"),
        ({"logits": X[0, 0]}, r"shape \[..., V\]"),
        ({"logits": X[:, :0]}, "at least 1"),
        ({"tokens": torch.tensor([0, 5])}, "id 5 .* width of 5"),
        ({"tokens": torch.tensor([-1, 0])}, "id -1"),
        ({"tokens": torch.tensor([0.0, 1.0])}, "must hold integers"),
        ({"tokens": torch.tensor([[0, 1]])}, r"shape \[2\].* got \[1, 2\]"),
        *(({"temperature": t}, "temperature must be") for t in (0, -1, nan, inf, "1", X)),
        *(({"confidence_k": k}, "confidence_k must be") for k in (-1, 1.5, True)),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"logits": X.to("meta"), "backend": "cpu"}, "takes CPU tensors"),
    ],
)
@pytest.mark.parametrize("logits", [X, X.clone().requires_grad_()], ids=["plain", "recorded"])
def test_wrong_arguments(logits, arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        stepdiv.token_stats(**{"logits": logits} | arguments)


@pytest.mark.parametrize(
    ("q", "message"),
    [(X[:, :4], "got 5 and 4"), (X[:1], "same shape"), (X.to("meta"), "same device")],
)
def test_rows_that_do_not_pair(q, message):
    with pytest.raises(ValueError, match=message):
        stepdiv.divergences(X, q)


def test_a_parameter_is_a_plain_tensor_while_gradients_are_off():
    with torch.no_grad():
        assert_close(stepdiv.entropy(torch.nn.Parameter(X), backend="cpu"), [1.609438] * 2)


def test_kernels_guard_the_token_ids_that_a_gpu_cannot_check(on):
    logits = on(torch.zeros(3, 5))
    backend = dispatch.choose(on.backend, logits)
    stats = backend.token_stats(as_rows(logits), on([2**40, -3, 4]), 1.0, 0)
    assert_close(stats[6], [nan, nan, -1.609438])


def test_auto_prefers_native_kernels_and_keeps_fake_tensors_from_them():
    assert dispatch.choose("auto", X).NAME == "cpu"
    assert stepdiv.entropy(X.to("meta")).shape == (2,)
    with torch._subclasses.FakeTensorMode():
        assert stepdiv.entropy(torch.zeros(2, 5)).shape == (2,)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_cpu_bits_do_not_depend_on_threads_or_batch(threads):
    p, q = peaked_logits(5, 70_000).requires_grad_(), peaked_logits(5, 70_000, seed=1)

    def results(rows):
        stats, measures = stepdiv.token_stats(p[rows]), stepdiv.divergences(p[rows], q[rows])
        values = [stats.entropy, stats.varentropy, measures.kl, measures.js]
        slopes = [torch.autograd.grad(x.sum(), p, retain_graph=True)[0][rows] for x in values]
        return torch.cat([torch.stack(values)[..., None], torch.stack(slopes)], -1)

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = results(slice(None))
        torch.set_num_threads(threads)
        assert torch.equal(results(slice(None)), alone)
        assert torch.equal(results(4), alone[:, 4])
    finally:
        torch.set_num_threads(before)


def test_an_instruction_set_that_the_processor_lacks():
    with pytest.raises(ValueError, match="does not have"):
        _cpu.use_instruction_set("mmx")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_logits_on_a_gpu_that_is_not_current(on):
    if on.device != "cuda":
        pytest.skip("is for the GPU backends")
    on.device = "cuda:1"
    with torch.cuda.device(0):
        assert check_stats(on(peaked_logits(2, 9000)), on).entropy.device == torch.device("cuda:1")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replay_in_a_cuda_graph(on):
    if on.device != "cuda":
        pytest.skip("is for the GPU backends")
    logits, graph = on(peaked_logits(2, 9000)), torch.cuda.CUDAGraph()
    expected = stepdiv.entropy(logits * 2, backend=on.backend)
    with torch.cuda.graph(graph):
        result = stepdiv.entropy(logits, backend=on.backend)
    logits *= 2
    graph.replay()
    assert torch.equal(result, expected)


def test_a_torch_that_exports_no_thread_pool(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(ctypes, "CDLL", lambda path: object())
        importlib.reload(backend_cpu)
    try:
        logits = peaked_logits(3, 70_000)
        assert_close(
            stepdiv.entropy(logits, backend="cpu"), reference.token_stats(logits)["entropy"]
        )
    finally:
        importlib.reload(backend_cpu)
