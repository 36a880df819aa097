"""What nvcc makes of the CUDA kernels. Their numbers are tested with the other backends'."""

import re
import shutil
import subprocess

import pytest
from cuda_on_host import SOURCE

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

READERS = [
    "slice_stats",
    "slice_pairs",
    "slice_roots",
    "stats_gradient",
    "side_gradient",
    "advance",
]
SLOW = [pytest.param(target, marks=pytest.mark.slow) for target in ("sm_89", "sm_100", "sm_120")]


@pytest.fixture(scope="module", params=["sm_80", "sm_90", *SLOW])
def compiled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    command = ["nvcc", "-O3", "-std=c++17", f"-arch={request.param}", "--cubin", "--keep"]
    command += ["--resource-usage", SOURCE / "launch.cu"]
    report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return report.stderr, (folder / "launch.ptx").read_text()


def test_nothing_spills(compiled):
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled[0])
    assert usage == [("0", "0")] * 13


@pytest.mark.parametrize("kernel", READERS)
def test_logits_are_read_16_bytes_at_a_time(compiled, kernel):
    entries = [part for part in compiled[1].split(".entry ")[1:] if kernel in part.split("(")[0]]
    loads = [len(re.findall(r"ld\.global[.\w]*\.v4\.[fub]32", code)) for code in entries]
    assert min(loads) >= 8  # 4 + 2 + 2 by dtype


def test_a_tracker_writes_its_logits_and_sums_16_bytes_at_a_time(compiled):
    (code,) = (part for part in compiled[1].split(".entry ")[1:] if "advance" in part.split("(")[0])
    stores = re.findall(r"st\.global[.\w]*\.v4\.[fub]32", code)
    assert len(stores) >= 12  # 4 + 2 + 2 by dtype, and 4 of sums


def test_no_sum_depends_on_the_order_of_threads(compiled):
    atomics = re.findall(r"\b(?:atom|red)\.\S+", compiled[1])
    assert set(atomics) == {"atom.shared.add.u32"}
