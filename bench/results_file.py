"""A run's results, and the file under its processor's or card's name that holds them."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import cpuinfo
import torch
from sizes import GPU, HEADLINE, TINY

from stepdiv import _cpu
from stepdiv.cli.doctor import versions

_BENCH = Path(__file__).parent
_FOLDER = _BENCH.parent / "build" / "tiny-results" if TINY else _BENCH / "results"
_IDENTITY = ("op", "width", "rows", "dtype", "hidden", "model", "backend")


def _machine() -> dict[str, Any]:
    peers = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {
        "device": torch.cuda.get_device_name() if GPU else cpuinfo.get_cpu_info()["brand_raw"],
        "cuda": torch.version.cuda,
        "instruction_set": _cpu.instruction_set(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "malloc_tuned": "MALLOC_TRIM_THRESHOLD_" in os.environ,
        "versions": versions() | {n: peers.get(n) for n in ("trl", "lm-polygraph", "liger-kernel")},
    }


def _identity(case: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(case.get(field) for field in _IDENTITY)


class Results:
    """
    Rewrites the file at every change, so a run that is cut off keeps what it has. The file also
    keeps its earlier cases that this run has not measured again.
    """

    def __init__(self, record: bool) -> None:
        self._machine = _machine()
        # Virtual machines give processors of several generations one name.
        name = self._machine["device"] + f" {self._machine['instruction_set']}" * (not GPU)
        name = re.sub(r"\W+", "-", name.lower()).strip("-")
        self.path = _FOLDER / f"{name}.json" if record else None
        earlier = json.loads(self.path.read_text()) if self.path and self.path.exists() else {}
        self._earlier = {_identity(case): case for case in earlier.get("cases", [])}
        self._cases: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._unfinished: dict[str, str] = earlier.get("unfinished", {})

    def add(self, case: dict[str, Any]) -> None:
        self._cases[_identity(case)] = case
        self._write()

    def mark(self, tests: list[str], reason: str | None) -> None:
        """Say why these tests have not finished, or with None that they have."""
        marked = self._unfinished | dict.fromkeys(tests, reason)
        self._unfinished = {test: why for test, why in marked.items() if why is not None}
        self._write()

    def of_this_run(self) -> dict[str, Any]:
        return {
            "machine": self._machine,
            "headline_width": HEADLINE,
            "unfinished": self._unfinished,
            "cases": list(self._cases.values()),
        }

    def _write(self) -> None:
        if self.path is None:
            return
        whole = self.of_this_run() | {"cases": list((self._earlier | self._cases).values())}
        rounded = json.loads(json.dumps(whole), parse_float=lambda x: float(f"{float(x):.4g}"))
        lines = ",\n".join(map(json.dumps, rounded.pop("cases")))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        partial.write_text(f'{json.dumps(rounded)[:-1]}, "cases": [\n{lines}\n]}}\n')
        partial.replace(self.path)
