"""
The time and memory of `stepdiv import`: python bench/import_log.py [REPLIES ...]

The log is made up, in plain columns, with a reference for each reply. Memory is the peak beyond
the imports. This needs Linux.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from run_scale import STEPS, TOKENS, command, peak_mb


def write_log(path: Path, size: int) -> None:
    random = np.random.default_rng(0)
    line = [*[" word"] * (TOKENS // STEPS - 4), " is", " then"]
    with path.open("w") as log:
        for i in range(size):
            tokens = [x for n in random.integers(9, size=STEPS) for x in (*line, f" {n}", ".\n")]
            logprobs = (-random.exponential(0.3, TOKENS)).tolist()
            row = {"question": f"Question {i}?", "reference": 4}
            print(json.dumps(row | {"tokens": tokens, "logprobs": logprobs}), file=log)


def measure(size: int, scratch: Path) -> None:
    write_log(log := scratch / "log.jsonl", size)
    start = time.process_time()
    megabytes = peak_mb(lambda: command("import", log, "-o", scratch / "run"))
    seconds = time.process_time() - start
    print(f"{size} replies of {TOKENS} tokens: {seconds:.1f} s of CPU, {megabytes:.0f} MB")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (1000, 10_000)):
        with tempfile.TemporaryDirectory() as folder:
            measure(size, Path(folder))
