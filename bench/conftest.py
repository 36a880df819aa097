"""
Writes each run to bench/results/, under the name of its processor or card. The ops that the run
left out keep their earlier cases.
"""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

import cpuinfo
import pytest
import summary
import torch
from racing import GPU

from stepdiv import _cpu
from stepdiv.toolkit.cli.doctor import versions

cases = []


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="write the results to bench/results/")


def machine():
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


@pytest.fixture(autouse=True)
def keep(benchmark):
    yield
    if benchmark.extra_info:
        cases.append(dict(benchmark.extra_info))


def pytest_terminal_summary(terminalreporter, config):
    if cases:
        results = {"machine": machine(), "cases": cases}
        terminalreporter.write_line(summary.as_markdown(results))
        if config.getoption("--record"):
            name = re.sub(r"\W+", "-", results["machine"]["device"].lower()).strip("-")
            path = Path(__file__).parent / "results" / f"{name}.json"
            earlier = json.loads(path.read_text())["cases"] if path.exists() else []
            measured = {case["op"] for case in cases}
            results["cases"] = [case for case in earlier if case["op"] not in measured] + cases
            rounded = json.loads(
                json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")
            )
            lines = ",\n".join(map(json.dumps, rounded["cases"]))
            path.write_text(
                f'{{"machine": {json.dumps(rounded["machine"])}, "cases": [\n{lines}\n]}}\n'
            )
            terminalreporter.write_line(f"Wrote {path}")
