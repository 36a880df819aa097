"""
How the cost of a run folder grows with its traces: python bench/run_scale.py [SIZE ...]

The command's own loop reads a file and writes the folder. Only the model is left out: copies of a
few tracked traces stand in for its work. Each size has a fresh process. This needs Linux.
"""

import copy
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that peak_mb measures the host

import torch
from made_up import tokenizer_of
from memory import peak_mb

import stepdiv
from stepdiv import TraceFeatures
from stepdiv.toolkit.data.problems import Problem, read_problems
from stepdiv.toolkit.runner.ranks import Ranks
from stepdiv.toolkit.runner.run_config import RunConfig
from stepdiv.toolkit.runner.run_folder import RunFolder
from stepdiv.toolkit.runner.run_loop import RunLoop

TOKENS, STEPS, BATCH, WIDTH = 200, 10, 16, 1000


def tracked_batch() -> list[stepdiv.Trace]:
    """One token in ten is a number."""
    torch.manual_seed(0)
    tokenizer = copy.deepcopy(tokenizer_of(WIDTH - 100))
    tokenizer.add_tokens([str(number) for number in range(100)])
    tracker = stepdiv.Tracker(tokenizer, steps=TOKENS // STEPS, token_classes=["numbers"])
    for _ in range(TOKENS):
        tracker.update(torch.randn(BATCH, WIDTH) * 4, torch.randint(WIDTH, (BATCH,)))
    return tracker.finish()


class Copying(RunLoop):
    def _load_model(self, run: RunFolder) -> Any:
        run.check_model({"dtype": "float32"})
        traces = tracked_batch()

        def keyed(problems: Sequence[Problem]) -> list[stepdiv.Trace]:
            for problem, trace in zip(problems, traces, strict=False):
                trace.group, trace.meta = problem.group, problem.meta
            return traces[: len(problems)]

        return keyed


def measure(size: int) -> None:
    def timed(phase: str, work: Callable[[], object]) -> None:
        clock = []
        peak = peak_mb(lambda: clock.extend([time.process_time(), work(), time.process_time()]))
        print(f"| {size:,} | {phase} | {clock[2] - clock[0]:.1f} | {peak:,.0f} |", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        file, run = Path(scratch, "in.jsonl"), Path(scratch, "run")
        rows = ({"question": f"{i} " + "word " * 50, "response": "1"} for i in range(size))
        file.write_text("\n".join(map(json.dumps, rows)))
        read, traces = partial(read_problems, str(file), {}, scoring=True), []
        loop = Copying(RunConfig(scratch), BATCH, Ranks(), lambda text: None, lambda *count: None)
        timed("write", lambda: loop.fill(run, read))
        timed("resume", lambda: loop.fill(run, read))
        timed("load", lambda: traces.extend(stepdiv.load(run)))
        assert len({trace.group for trace in traces}) == len(traces) == size
        timed("features", lambda: TraceFeatures().fit_transform(traces))
        disk = sum(path.stat().st_size for path in run.iterdir())
        print(f"| {size:,} | on disk | | {disk / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    print("| traces | phase | CPU seconds | MB added at the peak |\n|---|---|---|---|", flush=True)
    for each in sys.argv[1:] or (10_000, 100_000):
        process = multiprocessing.get_context("fork").Process(target=measure, args=(int(each),))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)
