"""What "auto" takes. The CPU plays a GPU here, with Triton's interpreter and the CUDA source."""

import sys
import warnings

import pytest
import torch
import toy
import triton
from checking import check_stats
from gradient_checking import check_divergence_gradients, check_stats_gradient
from triton.backends.nvidia.driver import CudaDriver

import stepdiv
from stepdiv.core.ops import backend_triton, dispatch, peaked_logits

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="plays a GPU on the CPU")

FEW = peaked_logits(2, 50)
MANY = peaked_logits(3, 50)


def forget():
    dispatch._choose.cache_clear()
    backend_triton._options.cache_clear()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(backend_triton, "_first_launches", {})
    forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "stepdiv falls back")
        yield
    forget()


@pytest.fixture
def auto(monkeypatch, cuda_kernels, quick_interpreter):
    monkeypatch.setitem(dispatch._PREFERRED, "cpu", dispatch._PREFERRED["cuda"])
    monkeypatch.setattr(dispatch, "_FEW_ENTRIES", FEW.numel())
    return Auto()


class Auto:
    backend, interpreted = "auto", True

    def __call__(self, values):
        return values


def without(monkeypatch, backend):
    monkeypatch.setitem(sys.modules, f"stepdiv._{backend}", None)
    monkeypatch.delattr(stepdiv, f"_{backend}", raising=False)
    monkeypatch.delitem(sys.modules, f"stepdiv.core.ops.backend_{backend}", raising=False)


def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(backend_triton, "_INTERPRETED", False)
    return "0 active drivers"


def no_compiler(monkeypatch, tmp_path):
    """Triton is told of a card, and then really tries to build its driver's module."""
    monkeypatch.setattr(backend_triton, "_INTERPRETED", False)
    monkeypatch.setattr(CudaDriver, "is_active", staticmethod(lambda: True))
    monkeypatch.delenv("CC", raising=False)
    for name in ("PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    return "Failed to find C compiler"


def break_kernels(monkeypatch):
    def fail(*arguments):
        raise triton.runtime.errors.PTXASError("this card is too new")

    monkeypatch.setattr(backend_triton, "_run", fail)


@pytest.mark.parametrize("fault", [no_driver, no_compiler])
def test_a_driver_that_does_not_start(monkeypatch, tmp_path, fault):
    cause, gpu = fault(monkeypatch, tmp_path), torch.device("cuda", 0)
    without(monkeypatch, "cuda")
    with pytest.warns(RuntimeWarning, match=f'"torch".*{cause}.*"cuda" .*not built') as said:
        chosen = {dispatch._choose("auto", gpu, torch.Tensor, k, False).NAME for k in (0, 20)}
    assert (chosen, len(said)) == ({"torch"}, 1)
    with pytest.raises(RuntimeError, match=f'"triton" cannot be used.*{cause}'):
        dispatch._choose("triton", gpu, torch.Tensor, 0, False)


def test_cuda_where_launches_count_and_triton_elsewhere(auto, monkeypatch):
    assert [dispatch.choose("auto", x).NAME for x in (FEW, MANY)] == ["cuda", "triton"]
    assert dispatch.choose_for_tracker("auto", MANY, 0).NAME == "cuda"
    assert dispatch.choose("auto", MANY, k=300).NAME == "torch"
    assert not backend_triton._first_launches  # choosing has compiled nothing
    without(monkeypatch, "cuda"), forget()
    assert dispatch.choose("auto", FEW).NAME == "triton"


def test_a_first_kernel_that_fails_gives_way_forward_and_backward(auto, monkeypatch):
    break_kernels(monkeypatch)
    with pytest.warns(RuntimeWarning, match='backend "cuda".*too new') as said:
        check_divergence_gradients(MANY, MANY.flip(0) / 2, auto, ["kl", "js"])
        check_stats_gradient(MANY, auto, ["entropy"])
    assert (dispatch.choose("auto", MANY).NAME, len(said)) == ("cuda", 1)


def test_a_named_backend_never_gives_way(auto, monkeypatch):
    break_kernels(monkeypatch)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'"triton" cannot be used.*too new'):
            stepdiv.entropy(MANY, backend="triton")


def test_what_a_forward_pass_saved_goes_to_no_other_backend(auto, monkeypatch):
    entropy = stepdiv.entropy(MANY.clone().requires_grad_())
    break_kernels(monkeypatch)
    with pytest.raises(triton.runtime.errors.PTXASError):
        entropy.sum().backward()


def test_a_tracker_loses_nothing_when_its_first_kernel_fails(auto, monkeypatch):
    without(monkeypatch, "cuda"), break_kernels(monkeypatch)
    ids = toy.encode("a\nb\nc")
    logits = toy.logits_for(ids, width=5000)
    with pytest.warns(RuntimeWarning, match='backend "torch".*too new'):
        trace = toy.track(ids, auto, logits, confidence_k=2)
    assert (trace.text, trace.n_steps) == ("a\nb\nc", 3)
    toy.assert_numbers(trace, logits, k=2)


def test_no_cpu_extension(monkeypatch):
    without(monkeypatch, "cpu")
    with pytest.warns(RuntimeWarning, match='backend "torch".*not built') as said:
        check_stats(FEW, Auto(), k=1), check_stats(FEW, Auto(), k=2)
    assert len(said) == 1
