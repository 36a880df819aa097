"""
Measures `stepdiv.grade` against public labels, and its time on text that loops.

    python bench/grading.py DATA [--output bench/results/grading.json]

DATA is a folder with any of these files:

    evouna/{nq,triviaqa}.jsonl            golden_answer; answer_SYSTEM and judge_SYSTEM
    gsm8k/example_model_solutions.jsonl   as OpenAI publishes it
    processbench/gsm8k.json               with gsm8k/test.jsonl, which has its references
    svamp/solutions-*.jsonl               response, answer, correct
    svamp/logprobs-*.jsonl                tokens, answer, correct
    math500/math500.jsonl, medqa/test.jsonl   each reference is given as the response

EVOUNA's questions are split by a checksum. The rules were written on the first half alone.
"""

import argparse
import json
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepdiv import grade
from stepdiv.core.answers import answer_span, final_answer

LOOPS = ["#", "1", "{", "}", "The answer is ", "\\boxed{", "1,", "1. ", "$", "\\(", " ", "\n", "*"]
LOOPS += ["(", "A", "A, ", "one ", "<answer>", '"answer": [', '{"key": 1}', "analysis", "答案是"]


class Labelled(NamedTuple):
    question: str
    response: str
    reference: Any
    right: bool
    options: dict[str, str] | None = None


def rows_of(data: Path, pattern: str) -> Iterator[dict[str, Any]]:
    for path in sorted(data.glob(pattern)):
        with path.open(encoding="utf-8") as file:
            yield from json.load(file) if path.suffix == ".json" else map(json.loads, file)


def data_sets(data: Path) -> dict[str, list[Labelled]]:
    evouna = [
        Labelled(row["question"], str(row[f"answer_{system}"]), row["golden_answer"].split("/"), x)
        for row in rows_of(data, "evouna/*.jsonl")
        for system in ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
        if isinstance(x := row.get(f"judge_{system}"), bool) and row[f"answer_{system}"]
    ]
    gsm8k = {row["question"].strip(): row["answer"] for row in rows_of(data, "gsm8k/test.jsonl")}
    medqa = list(rows_of(data, "medqa/test.jsonl"))
    return {
        "EVOUNA, first half": [x for x in evouna if zlib.crc32(x.question.encode()) % 2 == 0],
        "EVOUNA, held-out half": [x for x in evouna if zlib.crc32(x.question.encode()) % 2],
        "EVOUNA, all": evouna,
        "GSM8K": [
            Labelled(row["question"], cell["solution"], row["ground_truth"], cell["is_correct"])
            for row in rows_of(data, "gsm8k/example_model_solutions.jsonl")
            for cell in row.values()
            if isinstance(cell, dict)
        ],
        "ProcessBench": [
            Labelled(
                question, "\n".join(row["steps"]), gsm8k[question], row["final_answer_correct"]
            )
            for row in rows_of(data, "processbench/gsm8k.json")
            if (question := row["problem"].strip()) in gsm8k
        ],
        "SVAMP, SmolLM2": [
            Labelled(row["question"], row["response"], row["answer"], row["correct"])
            for row in rows_of(data, "svamp/solutions-*.jsonl")
        ],
        "SVAMP, Llama": [
            Labelled(row["question"], "".join(row["tokens"]), row["answer"], row["correct"])
            for row in rows_of(data, "svamp/logprobs-*.jsonl")
        ],
        "MATH-500, itself": [
            Labelled(row["problem"], form.format(row["answer"]), row["answer"], True)
            for row in rows_of(data, "math500/math500.jsonl")
            for form in ("\\boxed{{{}}}", "The answer is ${}$.")
        ],
        "MedQA, itself": [
            Labelled(row["question"], f"The answer is {said}.", row["answer_idx"], True, options)
            for row in medqa
            for options in [row["options"]]
            for said in (row["answer_idx"], options[row["answer_idx"]])
            if said == row["answer_idx"] or said not in options  # a figure's parts have letters too
        ],
    }


def agreement(cases: list[Labelled]) -> dict[str, Any]:
    """Each share has a 95% interval, from a bootstrap over the questions."""
    grades = [grade(case.response, case.reference, case.options).correct for case in cases]
    right = np.array([case.right for case in cases])
    decided = np.array([correct is not None for correct in grades])
    graded_right = np.array([correct is True for correct in grades])
    agrees, everything = decided & (graded_right == right), np.ones_like(right)
    questions, owner = np.unique([case.question for case in cases], return_inverse=True)
    draws = np.random.default_rng(0).poisson(1, (2000, len(questions)))
    figures: dict[str, Any] = {"responses": len(cases), "agreeing": int(agrees.sum())}
    figures["undecided"] = int((~decided).sum())
    for name, (part, whole) in {
        "decided": (decided, everything),
        "agreement": (agrees, decided),
        "right among the undecided": (right & ~decided, ~decided),
        "right by the labels": (right, everything),
        "right by the grader": (graded_right, decided),
    }.items():
        if whole.any():
            above, below = (draws @ np.bincount(owner, x) for x in (part, whole))
            interval = np.quantile(above[below > 0] / below[below > 0], [0.025, 0.975])
            figures[name] = np.round([part.sum() / whole.sum(), *interval], 3).tolist()
    return figures


def seconds_on(text: str) -> float:
    """To find its answer, and to grade it against each kind of reference. The best of three."""
    times = []
    for again in range(3):
        text += " " * again  # or the package's caches would hold it
        start = time.process_time()
        final_answer(text), final_answer(text, cut_off=True), answer_span(text)
        for reference in ("12", "B", "Paris", "2024-03-04"):
            grade(text, reference)
        times.append(time.process_time() - start)
    return round(min(times), 4)


def looping() -> Iterator[tuple[str, dict[int, float]]]:
    for loop in LOOPS:
        yield loop, {size: seconds_on(loop * (size // len(loop))) for size in (32_000, 320_000)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    results: dict[str, Any] = {"labels": {}, "seconds on loops, by characters": {}}
    for name, cases in data_sets(arguments.data).items():
        if cases:
            print(name, results["labels"].setdefault(name, agreement(cases)), flush=True)
    for loop, seconds in looping():
        print(repr(loop), results["seconds on loops, by characters"].setdefault(loop, seconds))
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
