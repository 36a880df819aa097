"""
Compiles the Triton kernels for a GPU that need not be present, and prints what came out as JSON.

    python tests/kernels/compile_ahead.py 80|120|gfx942|... one|some|all

The backend's own launches are replayed, so Triton specialises them as it would on the card.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from stepdiv.core.ops import backend_triton, layout
from stepdiv.core.ops.layout import PLAIN_PAIR, PairOptions
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.state import Batch, Tables, TrackerState
from stepdiv.kernels.tiles import IN_LANE, LANES

WIDTH, RAGGED = 151_936, 50_257
compiled = {}


def compile_instead(kernel, grid, device, options, *arguments):
    binary = kernel.warmup(*arguments, grid=grid, **options)
    compiled.setdefault(binary.hash, (case, binary))


def tile_bytes(binary):
    """What a thread loads and stores of whole tiles, if it passes each line of the kernel once."""
    tile_access = rf"tt\.(?:load|store) .*: tensor<\d+x{LANES.value}x\d+x!tt\.ptr<b?f(\d+)>>"
    return sum(
        IN_LANE.value * int(bits) // 8 for bits in re.findall(tile_access, binary.asm["ttir"])
    )


def describe(case, binary):
    if "amdgcn" in binary.asm:
        code = binary.asm["amdgcn"]
        usage = r"vgpr_count:\s+(\d+)", r"private_segment_fixed_size:\s+(\d+)"
        registers, stack = (int(re.search(pattern, code)[1]) for pattern in usage)
        wide = re.findall(r"(?:global|buffer)_(?:load|store)_dwordx4", code)
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        wide = re.findall(r"(?:ld|st)\.global[\w.:]*\.(?:v4\.b32|v2\.b64)", binary.asm["ptx"])
    return {
        "case": case,
        "kernel": binary.name,
        "registers": registers,
        "stack": stack,
        "tile_bytes": tile_bytes(binary),
        "wide_bytes": 16 * len(wide),
    }


def logits(dtype, width=WIDTH, rows=4):
    return Rows(torch.empty(rows, width, dtype=dtype, device="meta"))


def advance(rows, k, held=None):
    integers = torch.zeros(3, 2, 5, dtype=torch.int32)
    state = TrackerState(Tables(integers, integers, torch.ones(2, rows.width)), 7, 1.0, k, True)
    state.grow(5)
    state.hold(held or rows.base.dtype)
    records = torch.zeros(64, layout.RECORD_WORDS, dtype=torch.int32)
    backend_triton.advance(state, Batch(4, rows.base, None, None, None, records, 0, 0, False))


def stats_backward(rows, scale=1.0):
    saved = torch.zeros(rows.size, layout.SAVED_ROW_WORDS)
    tokens, out = torch.zeros(rows.size, rows.size, dtype=torch.int64), Rows(rows.base.contiguous())
    backend_triton.stats_backward(rows, saved, saved, tokens, scale, out)


def divergences(p, q, options=PLAIN_PAIR, wanted=(True, True)):
    """Forward, and backward by the sides that are wanted."""
    saved = torch.zeros(p.size, 2, layout.SAVED_SIDE_WORDS)
    backend_triton.divergences(p, q, saved, options)
    outs = [
        Rows(x.base.contiguous()) if want else None for x, want in zip((p, q), wanted, strict=True)
    ]
    if any(wanted):
        backend_triton.divergences_backward(p, q, saved, saved, *outs, options)


def one_of_each():
    global case
    case = "sweep"
    for batch in range(1, 301):
        rows = logits(torch.bfloat16, rows=batch)
        picks = torch.zeros(batch, dtype=torch.int64) if batch % 2 else None
        scale = 0.1 * (1 + batch % 20) if batch % 3 else torch.ones(batch)
        backend_triton.token_stats(rows._replace(picks=picks), picks, scale, 0)
        stats_backward(rows._replace(picks=picks), scale)
    case, rows = "aligned", logits(torch.bfloat16)
    divergences(rows, rows, wanted=(False, True))
    advance(rows, 20)
    backend_triton.log_normalise(logits(torch.float32), logits(torch.float32))


def some_variants():
    global case
    case, rows = "aligned", logits(torch.float32)
    divergences(rows, rows, PairOptions(measures=0b1), (False, True))
    advance(rows, 0)  # as the hosts call it
    case, rows = "ragged", logits(torch.float16, RAGGED)
    backend_triton.token_stats(rows, None, 1.0, 200)
    divergences(rows, rows, PairOptions(measures=0b100, beta=0.1), (False, False))


def every_variant():
    global case
    for case, width in (("aligned", WIDTH), ("ragged", RAGGED)):  # noqa: B007
        for dtype in layout.DTYPES:
            rows = logits(dtype, width)
            stats_backward(rows), divergences(rows, rows)
            for k in (0, 20, 200):
                backend_triton.token_stats(rows, None, 1.0, k), advance(rows, k)
            divergences(rows, rows, PairOptions(measures=0b11))
            divergences(rows, rows, PairOptions(beta=0.1), (False, False))
    backend_triton.log_normalise(logits(torch.float32, RAGGED), logits(torch.float32, RAGGED))
    case, half, single = "mixed", logits(torch.bfloat16), logits(torch.float32)
    divergences(half, single, wanted=(True, False)), advance(half, 20, held=torch.float32)
    case = "strided"
    column_major = Rows(logits(torch.float32, 4, RAGGED).base.T)
    backend_triton.token_stats(logits(torch.float32, 1), None, 1.0, 1)
    backend_triton.token_stats(column_major, None, 1.0, 20)
    stats_backward(column_major), divergences(rows, column_major), advance(column_major, 0)


name, extent = sys.argv[1:]
target = GPUTarget("cuda", int(name), 32) if name.isdigit() else GPUTarget("hip", name, 64)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
backend_triton._run = compile_instead
one_of_each()
if extent != "one":
    some_variants()
if extent == "all":
    every_variant()
print(json.dumps([describe(*entry) for entry in compiled.values()]))
