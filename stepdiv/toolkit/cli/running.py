"""`stepdiv generate` and `stepdiv score`: from a file of problems to a run folder."""

from typing import Annotated, Any

import torch
from typer import Option

from stepdiv.core.tracking.rules import parse_rule
from stepdiv.toolkit.cli.options import (
    AnswerProbe,
    BatchSize,
    Classes,
    Column,
    ConfidenceK,
    Device,
    Dtype,
    EngineArguments,
    EngineName,
    Exclude,
    File,
    HiddenStates,
    Instruction,
    Limit,
    Model,
    Output,
    Samples,
    Seed,
    SfcMemory,
    Split,
    Steps,
    System,
    Temperature,
    Template,
    TopK,
    TopP,
    json_or_text,
    keywords,
    token_classes,
)
from stepdiv.toolkit.cli.terminal import Json
from stepdiv.toolkit.cli.working import carry_out
from stepdiv.toolkit.runner.engine import BATCH_SIZES, Sampling, Setup
from stepdiv.toolkit.runner.job import Job


def _setup(given: dict[str, Any]) -> Setup:
    steps = json_or_text(given["steps"])
    parse_rule(steps)
    tracking = {"steps": steps, "token_classes": token_classes(given["token_class"])}
    tracking |= {name: given[name] for name in ("exclude", "confidence_k", "sfc_memory_mb")}
    return Setup(
        given["model"],
        given.get("engine", "transformers"),
        given["device"],
        given["dtype"],
        keywords("--engine-arg", given.get("engine_arg")),
        tracking,
        probes={name: given[name] for name in ("answer_probe", "hidden_states")},
    )


def _run(given: dict[str, Any], sampling: Sampling | None) -> None:
    """`given` are the command's parameters; `sampling` is None for `score`."""
    setup = _setup(given)
    wording = {name: given[name] for name in ("system", "instruction")}
    wording["template"] = keywords("--template-arg", given["template_arg"])
    columns = {name.removesuffix("_column"): x for name, x in given.items() if "_column" in name}
    rest = {name: given[name] for name in ("limit", "split", "samples", "seed") if name in given}
    job = Job(given["file"], columns, setup, wording, sampling, **rest)
    carry_out(job, given["output"], given["batch_size"] or BATCH_SIZES[setup.engine], given["json"])


def generate(
    file: File,
    model: Model,
    output: Output,
    max_new_tokens: Annotated[int, Option(min=1, help="Where a response is cut off.")] = 512,
    batch_size: BatchSize = None,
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
    samples: Samples = 1,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = 0,
    steps: Steps = "line",
    token_class: Classes = None,
    exclude: Exclude = None,
    confidence_k: ConfidenceK = 0,
    sfc_memory_mb: SfcMemory = 2000,
    answer_probe: AnswerProbe = False,
    hidden_states: HiddenStates = False,
    engine: EngineName = "transformers",
    engine_arg: EngineArguments = None,
) -> None:
    """Solve each problem with a model, grade the answers, and save the traces."""
    given = dict(locals())
    if temperature == 0 and samples > 1:
        raise ValueError("at --temperature 0 all --samples would be the same")
    chance: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    sampled = temperature != 0 and (samples > 1 or any(x is not None for x in chance.values()))
    _run(given, Sampling(max_new_tokens, sampled, **chance if sampled else {}))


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
