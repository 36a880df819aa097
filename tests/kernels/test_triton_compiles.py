import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EVERY_VARIANT = [pytest.param(f"{number} all", marks=pytest.mark.slow) for number in (80, 90)]


@pytest.fixture(scope="module", params=["80", "90", *EVERY_VARIANT], ids="sm_{}".format)
def binaries(request):
    script = Path(__file__).with_name("compile_ahead.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", script, *request.param.split()]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_kernel_compiles_without_spills(binaries):
    assert {binary["kernel"] for binary in binaries} == {
        "slice_stats",
        "finish_stats",
        "slice_divergences",
        "finish_divergences",
        "advance",
        "stats_backward",
        "divergences_backward",
    }
    assert [binary for binary in binaries if binary["stack"]] == []


def test_aligned_logits_are_read_16_bytes_at_a_time(binaries):
    readers = [
        b for b in binaries if b["case"] != "ragged" and not b["kernel"].startswith("finish")
    ]
    assert {binary["wide"] for binary in readers} == {True}


def test_batches_and_temperatures_share_one_compile(binaries):
    swept = [binary["kernel"] for binary in binaries if binary["case"] == "sweep"]
    assert swept == ["slice_stats", "finish_stats", "stats_backward"]
