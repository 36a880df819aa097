import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# NVIDIA's A100 and H100, and AMD's MI300.
QUICK = ["80 some", "90 one", "gfx942 one"]
SLOW = [pytest.param(each, marks=pytest.mark.slow) for each in ("80 all", "90 all", "gfx942 some")]


@pytest.fixture(scope="module", params=QUICK + SLOW)
def binaries(request):
    script = Path(__file__).with_name("compile_ahead.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", script, *request.param.split()]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_kernel_compiles_without_spills(binaries):
    assert {binary["kernel"] for binary in binaries} == {
        "slice_stats",
        "finish_stats",
        "slice_normalisers",
        "compare_pairs",
        "advance",
        "stats_backward",
        "divergences_backward",
    }
    assert [binary for binary in binaries if binary["stack"]] == []


def test_aligned_logits_are_read_16_bytes_at_a_time(binaries):
    readers = [b for b in binaries if b["case"] != "ragged" and b["reads"]]
    assert {binary["wide"] for binary in readers} == {True}


def test_batches_temperatures_and_optional_arguments_share_one_compile(binaries):
    swept = [binary["kernel"] for binary in binaries if binary["case"] == "sweep"]
    assert swept == ["slice_stats", "finish_stats", "stats_backward"]
