"""`stepdiv doctor`: what is installed, and whether each backend gives the right numbers here."""

import importlib.metadata
import platform
from types import SimpleNamespace
from typing import Any

import torch
import typer

import stepdiv
from stepdiv.cli.terminal import Json, print_json, print_table
from stepdiv.core.ops import BACKENDS, DTYPES, choose, peaked_logits, reference

_PACKAGES = ("torch", "transformers", "triton", "scikit-learn", "numpy", "safetensors")
_WIDTH = 8208  # three blocks, the last one short


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"stepdiv": stepdiv.__version__}
    found["python"] = platform.python_version()
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def _devices() -> dict[str, str]:
    found = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for i in range(torch.accelerator.device_count()):
            name = torch.cuda.get_device_name(i) if accelerator.type == "cuda" else accelerator.type
            found[f"{accelerator.type}:{i}"] = name
    return found


def _worst_error(backend: str, device: str) -> float:
    errors = []
    for dtype in DTYPES:
        p, q = (peaked_logits(2, _WIDTH, seed=seed).to(device, dtype) for seed in (0, 1))
        p[1, ::7] = -torch.inf
        tokens = p.argmax(-1)
        stats = stepdiv.token_stats(p, tokens, confidence_k=20, backend=backend)
        errors.append(reference.tolerance_used(stats, reference.token_stats(p, tokens, 1, 20)))
        measures = stepdiv.divergences(p, q, backend=backend)
        errors.append(reference.tolerance_used(measures, reference.divergences(p, q)))
    return max(errors)


def _gradient_error(backend: str, device: str) -> float:
    """Of entropy(p) + KL(p ‖ q), which is the cross-entropy."""
    sides = torch.stack([peaked_logits(2, _WIDTH, seed=seed) for seed in (0, 1)])
    exact = sides.double().requires_grad_()
    (want,) = torch.autograd.grad(-(exact[0].softmax(-1) * exact[1].log_softmax(-1)).sum(), exact)
    p, q = logits = sides.to(device).requires_grad_()
    total = stepdiv.entropy(p, backend=backend) + stepdiv.divergences(p, q, backend=backend).kl
    (got,) = torch.autograd.grad(total.sum(), logits)
    return reference.tolerance_used(SimpleNamespace(gradient=got), {"gradient": want.numpy()})


def _check(backend: str, device: str) -> dict[str, Any]:
    row: dict[str, Any] = {"backend": backend, "device": device}
    probe = torch.zeros(1, device=device)
    try:
        choose(backend, probe)
    except RuntimeError as refusal:
        return row | {"status": "unavailable", "detail": str(refusal).partition(": ")[2]}
    try:
        error = max(_worst_error(backend, device), _gradient_error(backend, device))
    except Exception as failure:  # a kernel that cannot compile or launch is what this is for
        return row | {"status": "FAILED", "detail": f"{type(failure).__name__}: {failure}"}
    details = [f"worst error is {error:.0%} of the tolerance"]
    if backend == "cpu":
        details.append(importlib.import_module("stepdiv._cpu").instruction_set())
    few, many = (backend == choose("auto", probe.expand(n)).NAME for n in (1, 2**30))
    if few or many:
        batches = "" if few and many else f" for {'small' if few else 'large'} batches"
        details.append(f"the default{batches}")
    return row | {"status": "ok" if error <= 1 else "FAILED", "detail": ", ".join(details)}


def doctor(json: Json = False) -> None:
    """Print versions and devices, and check the kernels against float64."""
    devices = _devices()
    gpus = [device for device in devices if device.startswith("cuda")] or ["cpu"]
    places = {"cpu": ["cpu"], "triton": gpus, "cuda": gpus, "torch": list(devices)}
    checks = [_check(backend, device) for backend in BACKENDS for device in places[backend]]
    if json:
        print_json({"versions": versions(), "devices": devices, "backends": checks})
    else:
        print_table(["package", "version"], versions().items())
        print_table(["device", "description"], devices.items())
        print_table(list(checks[0]), [list(check.values()) for check in checks])
    if any(check["status"] == "FAILED" for check in checks):
        raise typer.Exit(1)
