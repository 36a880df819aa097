import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# NVIDIA's A100 (80), L40 (89), H100 (90), B200 (100) and RTX 5090 (120), and AMD's MI300.
QUICK = ["80 some", "90 one", "gfx942 one"]
SLOW = [
    pytest.param(f"{target} all", marks=pytest.mark.slow)
    for target in (80, 89, 90, 100, 120, "gfx942")
]
OVER_ROWS = {
    "slice_stats",
    "slice_normalisers",
    "compare_pairs",
    "advance",
    "log_normalise",
    "stats_backward",
    "divergences_backward",
}


@pytest.fixture(scope="module", params=QUICK + SLOW)
def binaries(request):
    script = Path(__file__).with_name("compile_ahead.py")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-P", script, *request.param.split()]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_kernel_compiles_without_spills(binaries):
    assert {binary["kernel"] for binary in binaries} == OVER_ROWS | {"finish_stats"}
    assert [binary for binary in binaries if binary["stack"]] == []


def test_aligned_rows_are_read_and_written_16_bytes_at_a_time(binaries):
    aligned = [b for b in binaries if b["case"] in ("sweep", "aligned") and b["tile_bytes"]]
    assert {binary["kernel"] for binary in aligned} == OVER_ROWS
    assert [binary for binary in aligned if binary["wide_bytes"] < binary["tile_bytes"]] == []


def test_batches_temperatures_and_optional_arguments_share_one_compile(binaries):
    swept = [binary["kernel"] for binary in binaries if binary["case"] == "sweep"]
    assert swept == ["slice_stats", "finish_stats", "stats_backward"]
