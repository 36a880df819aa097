import gc
import importlib.util
import os
import sys

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from dataclasses import dataclass

import cuda_on_host
import numpy as np
import pytest
import servers
from hypothesis import settings

import stepdiv
from stepdiv import _cpu
from stepdiv.core.ops import dispatch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

GPU = torch.cuda.is_available()


def pytest_collection_finish():
    gc.freeze()  # or every collection goes through all that the tests have imported


@pytest.fixture
def few_draws(monkeypatch):
    """For tests that compute many bootstrap intervals, and do not check how wide they are."""
    monkeypatch.setattr("stepdiv.core.trace.bootstrap.DRAWS", 50)


@pytest.fixture
def with_a_key(monkeypatch, tmp_path):
    """For tests against a stand-in server. They work in a scratch folder, and retry at once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", servers.KEY)
    monkeypatch.setattr("stepdiv.hosts.client.sleep", lambda seconds: None)


@dataclass
class Target:
    """A backend, and the device that its tensors go on."""

    backend: str
    device: str

    @property
    def interpreted(self):
        return self.device == "cpu" and self.backend in ("triton", "cuda")

    def __call__(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)


TARGETS = [f"cpu-{name}" for name in _cpu.instruction_sets()] + ["torch", "triton", "cuda"]
TARGETS += ["torch-gpu"] * GPU


@pytest.fixture(scope="session")
def cuda_kernels(tmp_path_factory):
    """Without a GPU, the same source runs on the host."""
    if not GPU:
        own = tmp_path_factory.getbasetemp()
        shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        sys.modules["stepdiv._cuda"] = cuda_on_host.load(shared)
        stepdiv._cuda = sys.modules["stepdiv._cuda"]
        sys.modules.pop("stepdiv.core.ops.backend_cuda", None)
        dispatch._choose.cache_clear()
    elif not importlib.util.find_spec("stepdiv._cuda"):
        pytest.skip("stepdiv was installed without nvcc")


@pytest.fixture(scope="session")
def quick_interpreter():
    """
    Triton's interpreter patches the whole language again at every call of a helper, which is most
    of its time. Once a launch for each module does the same.
    """
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch(*arguments, **options):
        patched.clear()
        with np.errstate(over="ignore"):  # the sums of a broken row may overflow
            return run(*arguments, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch


@pytest.fixture(params=TARGETS)
def on(request):
    backend, _, variant = request.param.partition("-")
    if backend == "cpu":
        _cpu.use_instruction_set(variant)
    if backend == "cuda":
        request.getfixturevalue("cuda_kernels")
    if backend == "triton" and not GPU:
        request.getfixturevalue("quick_interpreter")
    on_gpu = GPU and (backend in ("triton", "cuda") or variant == "gpu")
    yield Target(backend, "cuda" if on_gpu else "cpu")
    _cpu.use_instruction_set(_cpu.instruction_sets()[0])
