"""`stepdiv generate` and `stepdiv score`: from a file of problems to a run folder."""

import json
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from stepdiv._extras import optional
from stepdiv.cli.terminal import Json, note, print_json, progress
from stepdiv.runs.loop import Run
from stepdiv.runs.problems import Problem, read_problems
from stepdiv.trace.trace import Trace
from stepdiv.tracking.classes import BUILT_IN
from stepdiv.tracking.rules import parse_rule
from stepdiv.tracking.tracker import Tracker


def _in(panel: str) -> Callable[..., Any]:
    return lambda text, *names, **more: Option(*names, help=text, rich_help_panel=panel, **more)


_input, _prompt, _signal, _sampling = map(_in, ("Input", "Prompt", "Signals", "Sampling"))

File = Annotated[
    str,
    Argument(help="CSV, JSON, JSON Lines or Parquet, or a Hugging Face data set as NAME[:SUBSET]."),
]
Model = Annotated[str, Option(help="A transformers model, by name or folder.")]
Output = Annotated[
    Path, Option("--output", "-o", help="The run folder. An unfinished run goes on.")
]
BatchSize = Annotated[int, Option(min=1, help="How many sequences run at once.")]
Device = Annotated[str | None, Option(help="By default a GPU if there is one.")]
Dtype = Annotated[str, Option(help="auto (float32 on a CPU), float32, bfloat16 or float16.")]
Limit = Annotated[int | None, _input("Take only the first rows.", min=1)]
Split = Annotated[str | None, _input("The data set's split; by default test.")]
Column = Annotated[str | None, _input("The column's name, if it is not a usual one.")]
System = Annotated[str | None, _prompt("A system message.")]
Instruction = Annotated[str | None, _prompt("Text to put after each question.")]
Template = Annotated[
    list[str] | None, _prompt("KEY=VALUE for the chat template, such as enable_thinking=false.")
]
Steps = Annotated[
    str, _signal('line, paragraph, sentence, a number of tokens, or ["delimiter", …].')
]
Classes = Annotated[
    list[str] | None,
    _signal("numbers (the default), operators, options, words, none, or NAME=PATTERN."),
]
Exclude = Annotated[
    tuple[str, str] | None, _signal("Two markers, between which the model did not choose the text.")
]
ConfidenceK = Annotated[int, _signal("The k of top_k_confidence.", min=0)]
SfcMemory = Annotated[float, _signal("The most that SFC may hold while a batch runs.", min=0)]
AnswerProbe = Annotated[bool, _signal("Ask for the answer after each step.", "--answer-probe")]
HiddenStates = Annotated[bool, _signal("Keep each step's mean hidden state.", "--hidden-states")]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except json.JSONDecodeError:
        return text


def _template(pairs: list[str] | None) -> dict[str, Any]:
    if wrong := [pair for pair in pairs or () if not re.match(r"\w+=", pair)]:
        raise ValueError(f"--template-arg takes KEY=VALUE, got {wrong[0]!r}")
    return {key: _json_or_text(value) for key, value in (p.split("=", 1) for p in pairs or ())}


def _classes(given: list[str] | None) -> dict[str, str]:
    pairs = [each.partition("=") for each in given or ["numbers"] if each != "none"]
    if wrong := [name for name, equals, _ in pairs if not equals and name not in BUILT_IN]:
        raise ValueError(f"--token-class takes {list(BUILT_IN)} or NAME=PATTERN, got {wrong[0]!r}")
    return {name: pattern or name for name, _, pattern in pairs}


def _run(given: dict[str, Any], sampling: dict[str, Any] | None) -> None:
    """`given` are the command's parameters; `sampling` is None for `score`."""
    steps = _json_or_text(given["steps"])
    parse_rule(steps)
    tracking = {"steps": steps, "token_classes": _classes(given["token_class"])}
    tracking |= {name: given[name] for name in ("exclude", "confidence_k")}
    probes = {name: given[name] for name in ("answer_probe", "hidden_states")}
    wording = {name: given[name] for name in ("system", "instruction")}
    wording["template"] = _template(given["template_arg"])
    columns = {name.removesuffix("_column"): x for name, x in given.items() if "_column" in name}
    read = read_problems(
        given["file"],
        columns,
        scoring=sampling is None,
        samples=given.get("samples", 1),
        limit=given["limit"],
        split=given["split"],
    )
    if any(p.grader.needs_math_verify and p.correct is None for p in read.problems):
        optional("math_verify", "math")
    settings = {"command": "score" if sampling is None else "generate"}
    settings |= {name: given[name] for name in ("model", "dtype")}
    run = Run(given["output"], settings | wording | tracking | probes | (sampling or {}))
    faults, problems = read.faults, run.still_to_do(read.problems)
    for fault in faults:
        note(f"skipped {fault}")
    if problems:
        tracking["sfc_memory_mb"] = given["sfc_memory_mb"]
        faults += _solve(
            run, problems, given, sampling, tracking=tracking, probes=probes, **wording
        )
    if not run.labels:
        raise ValueError(f"no row of {given['file']} could be used; {faults[0]}")
    right, wrong = run.labels.count(True), run.labels.count(False)
    if given["json"]:
        counts = {"traces": len(run.labels), "right": right, "wrong": wrong}
        print_json({"run": str(run.path), **counts, "skipped": faults})
    else:
        counts_text = f"{right} right, {wrong} wrong, {len(faults)} skipped"
        typer.echo(f"{run.path}: {len(run.labels)} traces; {counts_text}")


def _solve(
    run: Run, problems: list[Problem], given: dict[str, Any], sampling: Any, **options: Any
) -> list[str]:
    from stepdiv.runs.models import load_model
    from stepdiv.runs.solver import Solver

    note(f"loading {given['model']}")
    solver = Solver(*load_model(given["model"], given["device"], given["dtype"]), **options)
    Tracker(solver.tokenizer, **solver.tracking)  # a wrong option is no row's fault

    def generate_batch(batch: Sequence[Problem]) -> list[Trace]:
        settings = {name: value for name, value in sampling.items() if value is not None}
        key = f"{settings.pop('seed')} {batch[0].group} {batch[0].sample}"
        torch.manual_seed(zlib.crc32(key.encode()))
        return solver.generate(batch, **settings)

    faults = []
    with progress() as bar:
        task = bar.add_task("scoring" if sampling is None else "generating", total=len(problems))
        work = solver.score if sampling is None else generate_batch
        for done, fault in run.work_through(problems, work, given["batch_size"]):
            bar.advance(task, done)
            if fault:
                note(f"skipped {fault}")
                faults.append(fault)
    return faults


def generate(
    file: File,
    model: Model,
    output: Output,
    max_new_tokens: Annotated[int, Option(min=1, help="Where a response is cut off.")] = 512,
    batch_size: BatchSize = 16,
    device: Device = None,
    dtype: Dtype = "auto",
    json: Json = False,
    limit: Limit = None,
    split: Split = None,
    question_column: Column = None,
    answer_column: Column = None,
    id_column: Column = None,
    options_column: Column = None,
    system: System = None,
    instruction: Instruction = None,
    template_arg: Template = None,
    samples: Annotated[
        int, _sampling("Responses to each problem; over 1 they are sampled.", min=1)
    ] = 1,
    temperature: Annotated[
        float | None, _sampling("0 is greedy, as is the default.", min=0)
    ] = None,
    top_p: Annotated[float | None, _sampling("Nucleus sampling.", min=0, max=1)] = None,
    top_k: Annotated[int | None, _sampling("Sample among the k likeliest tokens.", min=1)] = None,
    seed: Annotated[int, _sampling("The same seed and batches give the same samples.")] = 0,
    steps: Steps = "line",
    token_class: Classes = None,
    exclude: Exclude = None,
    confidence_k: ConfidenceK = 0,
    sfc_memory_mb: SfcMemory = 2000,
    answer_probe: AnswerProbe = False,
    hidden_states: HiddenStates = False,
) -> None:
    """Solve each problem with a model, grade the answers, and save the traces."""
    given = dict(locals())
    if temperature == 0 and samples > 1:
        raise ValueError("at --temperature 0 all --samples would be the same")
    chance = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    sampled = temperature != 0 and (samples > 1 or any(x is not None for x in chance.values()))
    sampling = {
        "max_new_tokens": max_new_tokens,
        "do_sample": sampled,
        "num_beams": 1,
        "seed": seed,
    }
    _run(given, sampling | (chance if sampled else {}))


def score(
    file: File,
    model: Model,
    output: Output,
    batch_size: Annotated[int | None, Option(min=1, help="By default 8, or 1 on a CPU.")] = None,
    device: Device = None,
    dtype: Dtype = "auto",
    json: Json = False,
    limit: Limit = None,
    split: Split = None,
    question_column: Column = None,
    response_column: Column = None,
    answer_column: Column = None,
    correct_column: Column = None,
    id_column: Column = None,
    options_column: Column = None,
    system: System = None,
    instruction: Instruction = None,
    template_arg: Template = None,
    steps: Steps = "line",
    token_class: Classes = None,
    exclude: Exclude = None,
    confidence_k: ConfidenceK = 0,
    sfc_memory_mb: SfcMemory = 2000,
    answer_probe: AnswerProbe = False,
    hidden_states: HiddenStates = False,
) -> None:
    """Make and save traces of responses that already exist."""
    # On a CPU one text already fills the cores, so padding is all that a batch adds.
    batch_size = batch_size or (1 if device == "cpu" or not torch.accelerator.is_available() else 8)
    _run(dict(locals()), None)
