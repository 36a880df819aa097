"""Writes the inputs of studies.sh: two samples of ProcessBench, and the demo's problems."""

import json
import random
import sys
from pathlib import Path

from stepdiv.cli.demo import _problems

rows = json.loads(Path(sys.argv[1]).read_text())
lucky = [row for row in rows if row["label"] >= 0 and row["final_answer_correct"]]
others = [row for row in rows if row not in lucky]
random.Random(0).shuffle(others)
rows.sort(key=lambda row: len(row["problem"]) + sum(map(len, row["steps"])))
flawed, clean = ([row for row in rows if (row["label"] < 0) == own] for own in (False, True))
demo = [{"question": each.question, "answer": each.meta["reference"]} for each in _problems(100)]
inputs = {"sample": lucky + others, "shortest": flawed[:10] + clean[:10], "demo": demo}
for name, chosen in inputs.items():
    Path(sys.argv[2], f"{name}.json").write_text(json.dumps(chosen))
