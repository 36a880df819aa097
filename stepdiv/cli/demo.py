"""`stepdiv demo`: a small model solves some problems, and a classifier judges its answers."""

import math
import random
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

import stepdiv
from stepdiv.cli.outputs import check_traces_output
from stepdiv.cli.run_commands import Device, DeviceMap, Model, json_or_text
from stepdiv.cli.terminal import note, out, print_table, progress
from stepdiv.cli.trace_commands import print_traces
from stepdiv.core.answers.grading import Grader
from stepdiv.core.ops import choose
from stepdiv.core.scoring import input_device
from stepdiv.core.trace import Trace, printable
from stepdiv.toolkit.files.problems import Problem
from stepdiv.toolkit.runs.pipeline import Pipeline
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling

_TOKENS, _BATCH, _KINDS = 160, 48, 4


def _problems(count: int) -> list[Problem]:
    chance, problems = random.Random(0), []
    for i in range(count):
        a, b, c = chance.randint(10, 60), chance.randint(2, 30), chance.randint(2, 9)
        question, answer = [
            (
                f"A shelf holds {a} jars. {b} more are put on it. How many jars are there now?",
                a + b,
            ),
            (f"A bus has {a} riders, and {c} get off. How many riders are left?", a - c),
            (f"There are {c} trays with {b} rolls on each. How many rolls are there?", b * c),
            (
                f"A pond has {a} frogs. {b} arrive, and then {c} leave. How many frogs are there?",
                a + b - c,
            ),
        ][i % _KINDS]
        meta = {"question": question, "reference": str(answer)}
        problems.append(Problem("", question, Grader(str(answer)), meta, group=i + 1))
    return problems


def _judge(traces: list[Trace]) -> None:
    from stepdiv.metrics import auroc, auroc_interval

    if cut_off := sum(trace.cut_off for trace in traces):
        out.print(f"{cut_off} of {len(traces)} responses were cut off, and are left out.")
    traces = [trace for trace in traces if not trace.cut_off]
    cut = len(traces) * 2 // 3
    seen, unseen = traces[:cut], traces[cut:]
    if min(len({trace.label for trace in part}) for part in (seen, unseen)) < 2:
        right = sum(bool(trace.label) for trace in traces)
        out.print(f"{right} of {len(traces)} answers are right: too few of one kind to learn from.")
        return
    probabilities = stepdiv.confidence(unseen, stepdiv.CorrectnessClassifier().fit(seen))
    rows = [
        [
            t.group,
            t.answer,
            f"{p:.2f}",
            "trust" if p > 0.5 else "doubt",
            "right" if t.label else "wrong",
        ]
        for t, p in zip(unseen[:10], probabilities, strict=False)
    ]
    out.print(
        f"A classifier fitted on the first {cut} responses judges the next ones:", style="bold"
    )
    print_table(["problem", "answer", "P(right)", "verdict", "in truth"], rows)
    labels = [bool(trace.label) for trace in unseen]
    low, high = auroc_interval(labels, probabilities)
    interval = "too few for an interval" if math.isnan(low) else f"95%: {low:.2f}–{high:.2f}"
    out.print(
        f"AUROC on all {len(unseen)} held-out problems: {auroc(labels, probabilities):.2f} "
        f"({interval}). Length alone: {auroc(labels, [-t.n_tokens for t in unseen]):.2f}."
    )


def demo(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    problems: Annotated[int, Option(min=1, help="How many to solve.")] = 100,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .safetensors file to keep the traces in.")
    ] = None,
    device: Device = None,
    device_map: DeviceMap = None,
) -> None:
    """Watch a small model solve problems, then fit a classifier on its traces."""
    from stepdiv.toolkit.runs.engine_transformers import load

    check_traces_output(output)
    note(f"loading {model}")
    places = device_map and json_or_text(device_map)
    config = RunConfig(model, device=device, device_map=places, sampling=Sampling(_TOKENS))
    engine, listed = load(config), _problems(problems)
    place = input_device(engine.model)
    backend = choose("auto", torch.empty(0, device=place)).NAME
    out.print(f"{printable(model)} on {place}, watched by the {backend} backend\n")

    def solve(some: list[Problem], label: str) -> list[Trace]:
        batches = [some[start : start + _BATCH] for start in range(0, len(some), _BATCH)]
        traces: list[Trace] = []
        with progress() as bar:
            task = bar.add_task(label, total=len(batches) * _TOKENS)
            engine.on_token = lambda: bar.advance(task)
            for done, batch in enumerate(batches, 1):
                traces += Pipeline(config, engine)(batch)
                bar.update(task, completed=done * _TOKENS)
        return traces

    traces = solve(listed[:_KINDS], "solving the first problems")
    print_traces(dict(enumerate(traces)))
    out.print()
    if rest := listed[len(traces) :]:
        traces += solve(rest, f"solving {len(rest)} more")
    if output:
        stepdiv.save(traces, output)
        note(f"wrote {len(traces)} traces to {output}")
    if rest:
        _judge(traces)
