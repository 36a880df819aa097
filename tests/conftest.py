import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from dataclasses import dataclass

import pytest
from hypothesis import settings

from stepdiv import _cpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

GPU = torch.cuda.is_available()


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


TARGETS = [f"cpu-{name}" for name in _cpu.instruction_sets()] + ["torch", "triton"]
TARGETS += ["torch-gpu"] * GPU


@pytest.fixture(params=TARGETS)
def on(request):
    backend, _, variant = request.param.partition("-")
    if backend == "cpu":
        _cpu.use_instruction_set(variant)
    on_gpu = GPU and (backend == "triton" or variant == "gpu")
    yield Target(backend, "cuda" if on_gpu else "cpu")
    _cpu.use_instruction_set(_cpu.instruction_sets()[0])
