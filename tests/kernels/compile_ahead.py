"""
Compiles the Triton kernels for a GPU that need not be present, and prints what came out as JSON.

    python tests/kernels/compile_ahead.py 80 [all]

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
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.state import Batch, Tables, TrackerState

WIDTH = 151_936
compiled = {}


def compile_instead(kernel, grid, on, options, *arguments):
    binary = kernel.warmup(*arguments, grid=grid, **options)
    compiled.setdefault(binary.hash, (case, binary))


def describe(case, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    wide = re.search(r"ld\.global[\w.:]*\.(v4\.b32|v2\.b64)", binary.asm["ptx"]) is not None
    return {
        "case": case,
        "kernel": binary.name,
        "registers": registers,
        "stack": stack,
        "wide": wide,
    }


def logits(rows, dtype=torch.float32, width=WIDTH):
    return torch.empty(rows, width, dtype=dtype, device="meta")


def advance(k, late, scores, tokens=True, rows=False):
    integers = torch.zeros(3, 2, 5, dtype=torch.int32)
    weights = torch.ones(2, WIDTH if scores is None else scores.shape[1])
    state = TrackerState(Tables(integers, integers, weights), 7, 1.0, k, sliced=True)
    state.grow(3)
    ids = torch.zeros(2, dtype=torch.int64)
    records = torch.zeros(64, layout.RECORD_WORDS, dtype=torch.int32)
    optional = (ids if tokens else None, ids if rows else None, ids.bool() if rows else None)
    backend_triton.advance(state, Batch(2, scores, *optional, records, 0, 0, late))


def stats_backward(rows, out_picks=None):
    saved = torch.zeros(rows.size, layout.SAVED_ROW_WORDS)
    tokens = torch.zeros(rows.size, 1, dtype=torch.int64)
    backend_triton.stats_backward(
        rows,
        saved,
        saved,
        tokens,
        0.1 * (1 + rows.size % 20),
        Rows(rows.base.contiguous(), out_picks),
    )


def divergences_backward(p, q, wanted=(True, True)):
    saved = torch.zeros(p.size, 2, layout.SAVED_SIDE_WORDS)
    outs = [
        Rows(x.base.contiguous()) if want else None for x, want in zip((p, q), wanted, strict=True)
    ]
    backend_triton.divergences_backward(p, q, saved, saved, *outs)


def every_backward_variant():
    global case
    for case, width in (("aligned", WIDTH), ("ragged", 50_257)):  # noqa: B007
        for dtype in layout.DTYPES:
            plain, picked = Rows(logits(4, dtype, width)), Rows(logits(4, dtype, width), picks)
            stats_backward(plain), stats_backward(picked, picks)
            divergences_backward(plain, plain), divergences_backward(picked, plain, (True, False))
    column_major = Rows(logits(50_257, width=4).T)
    stats_backward(column_major), divergences_backward(plain, column_major)


target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
backend_triton._launch = compile_instead
picks = torch.zeros(4, dtype=torch.int64)

case = "sweep"
for batch in range(1, 301):
    backend_triton.token_stats(Rows(logits(batch)), None, 0.1 * (1 + batch % 20), 0)
    stats_backward(Rows(logits(batch)))

case = "aligned"
backend_triton.token_stats(Rows(logits(4, torch.bfloat16)), picks, 1.0, 0, torch.zeros(4))
backend_triton.token_stats(Rows(logits(4, torch.float16), picks), picks, 1.0, 20)
backend_triton.token_stats(Rows(logits(4)), picks, 1.0, 200)
backend_triton.divergences(Rows(logits(4)), Rows(logits(4)), torch.zeros(4))
backend_triton.divergences(Rows(logits(4, torch.bfloat16), picks), Rows(logits(4, torch.bfloat16)))
divergences_backward(Rows(logits(4, torch.bfloat16), picks), Rows(logits(4)), (False, True))
advance(0, False, logits(2, torch.bfloat16))
advance(20, True, logits(2), rows=True)
advance(0, True, logits(2), tokens=False)
advance(0, False, None, tokens=False)

case = "ragged"
backend_triton.token_stats(Rows(logits(4, torch.bfloat16, 50_257)), picks, 1.0, 0)
backend_triton.token_stats(Rows(logits(4, width=1)), picks, 1.0, 1)
advance(200, False, logits(2, torch.float16, 50_257))
backend_triton.divergences(Rows(logits(4, width=50_257)), Rows(logits(50_257, width=4).T))
backend_triton.divergences(*[Rows(logits(4, width=50_257))] * 2)
divergences_backward(*[Rows(logits(4, width=50_257))] * 2)

if sys.argv[2:] == ["all"]:
    every_backward_variant()

print(json.dumps([describe(*entry) for entry in compiled.values()]))
