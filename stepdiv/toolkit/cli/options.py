"""The options of the commands that run a model, and how their text is read."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from stepdiv.core.tracking.classes import BUILT_IN


def _in(panel: str) -> Callable[..., Any]:
    return lambda text, *names, **more: Option(*names, help=text, rich_help_panel=panel, **more)


_input, _prompt, _signal, _sampling = map(_in, ("Input", "Prompt", "Signals", "Sampling"))

File = Annotated[
    str,
    Argument(help="CSV, xlsx, JSON, JSON Lines, Parquet, or a Hub data set as NAME[:SUBSET]."),
]
Model = Annotated[str, Option(help="A transformers model, by name or folder.")]
Output = Annotated[
    Path, Option("--output", "-o", help="The run folder. An unfinished run goes on.")
]
BatchSize = Annotated[
    int | None, Option(min=1, help="How many sequences run at once: 16, or 256 with vLLM.")
]
EngineName = Annotated[str, Option(help="What runs the model: transformers or vllm.")]
EngineArguments = Annotated[
    list[str] | None, Option(help="KEY=VALUE for vLLM's LLM, such as max_model_len=4096.")
]
Device = Annotated[str | None, Option(help="By default a GPU if there is one.")]
Dtype = Annotated[str, Option(help="auto (float32 on a CPU), float32, bfloat16 or float16.")]
Limit = Annotated[int | None, _input("Take only the first rows.", min=1)]
Split = Annotated[str | None, _input("The data set's split (by default test), or a sheet's name.")]
Column = Annotated[str | None, _input("The column's name, if it is not a usual one.")]
System = Annotated[str | None, _prompt("A system message.")]
Instruction = Annotated[str | None, _prompt("Text to put after each question.")]
Template = Annotated[
    list[str] | None, _prompt("KEY=VALUE for the chat template, such as enable_thinking=false.")
]
Samples = Annotated[int, _sampling("Responses to each problem; over 1 they are sampled.", min=1)]
Temperature = Annotated[float | None, _sampling("0 is greedy, as is the default.", min=0)]
TopP = Annotated[float | None, _sampling("Nucleus sampling.", min=0, max=1)]
TopK = Annotated[int | None, _sampling("Sample among the k likeliest tokens.", min=1)]
Seed = Annotated[int, _sampling("The same seed and batches give the same samples.")]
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


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except json.JSONDecodeError:
        return text


def keywords(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    if wrong := [pair for pair in pairs or () if not re.match(r"\w+=", pair)]:
        raise ValueError(f"{flag} takes KEY=VALUE, got {wrong[0]!r}")
    return {key: json_or_text(value) for key, value in (p.split("=", 1) for p in pairs or ())}


def token_classes(given: list[str] | None) -> dict[str, str]:
    pairs = [each.partition("=") for each in given or ["numbers"] if each != "none"]
    if wrong := [name for name, equals, _ in pairs if not equals and name not in BUILT_IN]:
        raise ValueError(f"--token-class takes {list(BUILT_IN)} or NAME=PATTERN, got {wrong[0]!r}")
    return {name: pattern or name for name, _, pattern in pairs}
