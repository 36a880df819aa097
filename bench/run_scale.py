"""
How the cost of a run folder grows with its traces: python bench/run_scale.py [SIZE ...]

The command's own loop reads a file and writes the folder. Only the model is left out: copies of a
few tracked traces stand in for its work. Each phase has a fresh process. This needs Linux.
"""

import copy
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that peak_mb measures the host

import torch
from made_up import tokenizer_of
from memory import peak_mb

import stepdiv
from stepdiv import TraceFeatures
from stepdiv.cli.app import app
from stepdiv.toolkit.files.problems import Problem, read_problems
from stepdiv.toolkit.runs.ranks import Ranks
from stepdiv.toolkit.runs.run_config import RunConfig
from stepdiv.toolkit.runs.run_folder import RunFolder
from stepdiv.toolkit.runs.run_loop import RunLoop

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
                trace.label = bool(trace.token_ids[0] % 2)
            return traces[: len(problems)]

        return keyed


def command(*arguments: Any) -> None:
    gc.freeze()  # as the real command does
    app([*map(str, arguments)], standalone_mode=False)


def phases(size: int, scratch: Path) -> dict[str, Callable[[], object]]:
    file, run, fitted = scratch / "in.jsonl", scratch / "run", scratch / "classifier"
    with file.open("w") as rows:
        for i in range(size):
            print(json.dumps({"question": f"{i} " + "word " * 50, "response": "1"}), file=rows)
    read = partial(read_problems, str(file), {}, scoring=True)
    loop = Copying(RunConfig(str(scratch)), BATCH, Ranks(), lambda text: None, lambda *count: None)

    def fit() -> None:
        some = list(islice(stepdiv.scan(run), 200))
        stepdiv.save_estimator(stepdiv.CorrectnessClassifier().fit(some), fitted)

    return {
        "write": lambda: (loop.fill(run, read), fit()),
        "resume": lambda: loop.fill(run, read),
        "scan": lambda: sum(1 for _ in stepdiv.scan(run)),
        "features": lambda: (gc.freeze(), TraceFeatures().fit_transform(stepdiv.scan(run))),
        "predict": partial(
            command, "predict", run, "--classifier-file", fitted, "-o", scratch / "a.csv"
        ),
        "export by trace": partial(
            command, "export", run, "--by", "trace", "-o", scratch / "b.csv"
        ),
        "export by step": partial(command, "export", run, "-o", scratch / "c.parquet"),
        "review": partial(command, "review", run, "-o", scratch / "d.csv"),
    }


def measure(size: int, phase: str, work: Callable[[], object]) -> None:
    clock = []
    peak = peak_mb(lambda: clock.extend([time.process_time(), work(), time.process_time()]))
    print(f"| {size:,} | {phase} | {clock[2] - clock[0]:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    print("| traces | phase | CPU seconds | MB added at the peak |\n|---|---|---|---|", flush=True)
    for size in map(int, sys.argv[1:] or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as scratch:
            for phase in phases(size, Path(scratch)).items():
                process = multiprocessing.get_context("fork").Process(
                    target=measure, args=(size, *phase)
                )
                process.start()
                process.join()
                if process.exitcode:
                    sys.exit(1)
