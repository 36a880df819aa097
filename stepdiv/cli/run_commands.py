"""`stepdiv generate` and `stepdiv score`: from a file of problems to a run folder."""

import functools
import json
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stepdiv.cli.classifier_file import CheckSettings, load_classifier
from stepdiv.cli.option_groups import with_option_groups
from stepdiv.cli.terminal import Json, note, print_json, progress
from stepdiv.core.trace import printable
from stepdiv.core.tracking import BUILT_IN, parse_rule
from stepdiv.hosts.placement import computes_on_cpu
from stepdiv.toolkit.files.problems import read_problems
from stepdiv.toolkit.runs.outcomes import Summary
from stepdiv.toolkit.runs.ranks import Ranks, connected
from stepdiv.toolkit.runs.run_config import BATCH_SIZES, RunConfig, Sampling
from stepdiv.toolkit.runs.run_loop import IncompleteRun, RunLoop

_input, _prompt, _recording, _sampling, _server = (
    functools.partial(Option, rich_help_panel=panel)
    for panel in ("Input", "Prompt", "Recording", "Sampling", "Server")
)
Model = Annotated[str, Option(help="The language model, by its name on the Hub or its folder.")]
Device = Annotated[str | None, Option(help="By default a GPU if there is one.")]
DEVICE_MAP_HELP = "For a model too large for one GPU: auto, or JSON with each module's place."
DeviceMap = Annotated[str | None, Option(help=DEVICE_MAP_HELP)]
Dtype = Annotated[str, Option(help="auto (float32 on a CPU), float32, bfloat16 or float16.")]
System = Annotated[str | None, _prompt(help="A system message.")]
TemplateArg = Annotated[
    list[str] | None, _prompt(help="KEY=VALUE for the chat template: enable_thinking=false.")
]
Limit = Annotated[int | None, _input(help="Take only the file's first rows.", min=1)]
Split = Annotated[str | None, _input(help="A data set's split (test), or a sheet.")]
Column = Annotated[str | None, _input(help="The column's name, if it is not a usual one.")]
OwnGrader = Annotated[
    str | None, _input(help="MODULE:FUNCTION, from a response and a reference to true or false.")
]
Steps = Annotated[
    str, _recording(help='line, paragraph, sentence, a number of tokens, or ["delimiter", …].')
]
TokenClass = Annotated[
    list[str] | None,
    _recording(help="numbers (the default), operators, options, words, none, or NAME=PATTERN."),
]
Exclude = Annotated[
    tuple[str, str] | None, _recording(help="Two markers around text that is not the model's.")
]
Thinking = Annotated[
    tuple[str, str] | None, _recording(help="Two markers around thinking, if they are unusual.")
]
ConfidenceK = Annotated[int, _recording(help="The k of top_k_confidence.", min=0)]
SfcMemory = Annotated[
    float, _recording(help="The most to hold for comparing each step with the last (SFC).", min=0)
]


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except json.JSONDecodeError:
        return text


def _keywords(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    for place, pair in enumerate(pairs or (), 1):
        if not re.match(r"\w+=", pair):  # which is not quoted, since it may hold a key
            raise ValueError(
                f"{flag} takes KEY=VALUE, with a KEY of letters, digits and underscores; "
                f"{flag} number {place} is not of that form"
            )
    return {key: json_or_text(value) for key, value in (p.split("=", 1) for p in pairs or ())}


def imported(flag: str, name: str | None) -> Any:
    """The function that MODULE:FUNCTION names. The module may be in the current folder."""
    if name is None:
        return None
    sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(re.sub(r"\.py:", ":", name))
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(
            f"{flag} takes MODULE:FUNCTION, and cannot load {name!r}: {error}"
        ) from None
    if not callable(function):
        raise ValueError(f"{flag} takes MODULE:FUNCTION, and {name!r} is no function")
    return function


def token_classes(given: list[str] | None) -> dict[str, str]:
    pairs = [each.partition("=") for each in given or ["numbers"] if each != "none"]
    if wrong := [name for name, equals, _ in pairs if not equals and name not in BUILT_IN]:
        raise ValueError(f"--token-class takes {list(BUILT_IN)} or NAME=PATTERN, got {wrong[0]!r}")
    return {name: pattern or name for name, _, pattern in pairs}


@dataclass(frozen=True)
class RunOptions:
    """What both commands take."""

    file: Annotated[
        str, Argument(help="CSV, xlsx, JSON, JSON Lines, Parquet, or a Hub data set NAME[:SUBSET].")
    ]
    model: Model
    output: Annotated[Path, Option("--output", "-o", help="The run folder, new or to resume.")]
    device: Device = None
    device_map: DeviceMap = None
    dtype: Dtype = "auto"
    json: Json = False
    limit: Limit = None
    split: Split = None
    question_column: Column = None
    answer_column: Column = None
    id_column: Column = None
    options_column: Column = None
    grader: OwnGrader = None
    system: System = None
    instruction: Annotated[str | None, _prompt(help="Text to put after each question.")] = None
    template_arg: TemplateArg = None
    steps: Steps = "line"
    token_class: TokenClass = None
    exclude: Exclude = None
    thinking: Thinking = None
    confidence_k: ConfidenceK = 0
    sfc_memory_mb: SfcMemory = 2000
    answer_probe: Annotated[
        bool, _recording("--answer-probe", help="Ask for the answer after each step.")
    ] = False
    hidden_states: Annotated[
        bool, _recording("--hidden-states", help="Keep each step's mean hidden state.")
    ] = False

    def config(self) -> RunConfig:
        parse_rule(steps := json_or_text(self.steps))
        return RunConfig(
            self.model,
            device=self.device,
            device_map=self.device_map and json_or_text(self.device_map),
            dtype=self.dtype,
            tracking={
                "steps": steps,
                "token_classes": token_classes(self.token_class),
                "exclude": self.exclude,
                "thinking": self.thinking,
                "confidence_k": self.confidence_k,
                "sfc_memory_mb": self.sfc_memory_mb,
            },
            probes={"answer_probe": self.answer_probe, "hidden_states": self.hidden_states},
            system=self.system,
            grader=self.grader,
            instruction=self.instruction,
            template=_keywords("--template-arg", self.template_arg),
        )


@contextmanager
def resumable(output: Path, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if ranks.rank == 0:
            note(f"stopped; the same command goes on from the batches saved in {output}")
        raise


@contextmanager
def _summary_if_incomplete(options: RunOptions) -> Iterator[None]:
    try:
        yield
    except IncompleteRun as error:
        print_summary(options.output, error.summary, options.json)
        raise


def _run(
    options: RunOptions,
    config: RunConfig,
    batch_size: int,
    samples: int = 1,
    settling: Any = None,
    **columns: str | None,
) -> None:
    """Fill the folder, and say how it goes. Of several ranks, the first speaks for all."""
    columns |= {"question": options.question_column, "answer": options.answer_column}
    columns |= {"id": options.id_column, "options": options.options_column}
    scoring, output, bar = config.sampling is None, options.output, progress()
    read = functools.partial(
        read_problems,
        options.file,
        columns,
        scoring=scoring,
        samples=samples,
        split=options.split,
        grader=imported("--grader", options.grader),
    )
    task = bar.add_task("scoring" if scoring else "generating")
    with _summary_if_incomplete(options), connected() as ranks, ExitStack() as shown:

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if ranks.rank == 0 and not bar.live.is_started:
                shown.enter_context(bar)

        loop = RunLoop(config, batch_size, ranks, note, advance, settling, samples)
        with resumable(output, ranks):
            summary = loop.fill(output, read, options.limit)
    if summary:
        print_summary(output, summary, options.json)


def print_summary(output: Path, summary: Summary, json: bool) -> None:
    counts = f"{summary.right} right, {summary.wrong} wrong, {len(summary.skipped)} skipped"
    if summary.undecided:
        counts += f", {summary.undecided} that the grader could not judge"
    if unlabelled := summary.traces - summary.right - summary.wrong - summary.undecided:
        counts += f", {unlabelled} unlabelled"
    if summary.cut_off or summary.no_answer:
        counts += f"; {summary.cut_off} cut off, {summary.no_answer} with no answer"
    if json:
        print_json({"run": str(output), **asdict(summary)})
    else:
        typer.echo(printable(f"{output}: {summary.traces} traces; {counts}"))


@with_option_groups
def generate(
    options: RunOptions,
    max_new_tokens: Annotated[int, Option(min=1, help="Where a response is cut off.")] = 512,
    batch_size: Annotated[
        int | None, Option(min=1, help="By default 16, 256 in vLLM, 64 for a server.")
    ] = None,
    samples: Annotated[int, _sampling(help="Responses a problem; over 1, sampled.", min=1)] = 1,
    temperature: Annotated[float | None, _sampling(help="0 is greedy, the default.", min=0)] = None,
    top_p: Annotated[float | None, _sampling(help="Nucleus sampling.", min=0, max=1)] = None,
    top_k: Annotated[int | None, _sampling(help="Sample among the k likeliest.", min=1)] = None,
    seed: Annotated[int, _sampling(help="The same seed and batches give the same samples.")] = 0,
    until_settled: Annotated[
        float | None,
        _sampling(help="Stop sampling once an answer is this probable, such as 0.9."),
    ] = None,
    classifier_file: Annotated[
        Path | None, _sampling(help="What `stepdiv fit` wrote, to weigh the samples with.")
    ] = None,
    check_settings: CheckSettings = True,
    engine: Annotated[str, Option(help="transformers or vllm.")] = "transformers",
    engine_arg: Annotated[
        list[str] | None, Option(help="KEY=VALUE for vLLM's LLM, or for each request to a server.")
    ] = None,
    base_url: Annotated[
        str | None, _server(help="An OpenAI-compatible server. Its key: OPENAI_API_KEY.")
    ] = None,
    top_logprobs: Annotated[int, _server(help="How many to ask for.", min=0, max=20)] = 20,
    concurrency: Annotated[int, _server(help="How many requests are open at once.", min=1)] = 8,
    retries: Annotated[int, _server(help="After a timeout, rate limit or fault.", min=0)] = 3,
) -> None:
    """Solve each problem with a model, grade the answers, and save the traces."""
    if temperature == 0 and samples > 1:
        raise ValueError("at --temperature 0 all --samples would be the same")
    sampling = Sampling(max_new_tokens)
    if temperature != 0 and (samples > 1 or {temperature, top_p, top_k} != {None}):
        sampling = Sampling(max_new_tokens, True, temperature, top_p, top_k)
    engine = "server" if base_url and engine == "transformers" else engine
    config = replace(
        options.config(),
        engine=engine,
        arguments=_keywords("--engine-arg", engine_arg),
        sampling=sampling,
        seed=seed,
        base_url=base_url,
        top_logprobs=top_logprobs,
        concurrency=concurrency,
        retries=retries,
    )
    usual = max(BATCH_SIZES[engine], 4 * concurrency if base_url else 0)
    settling = None
    if until_settled is not None or classifier_file:
        from stepdiv.toolkit.runs.settling import Settling

        if samples < 2 or until_settled is None:
            raise ValueError("--until-settled needs --samples, and --classifier-file needs both")
        settling = Settling(until_settled, load_classifier(classifier_file, check_settings))
    _run(options, config, batch_size or usual, samples, settling)


@with_option_groups
def score(
    options: RunOptions,
    batch_size: Annotated[int | None, Option(min=1, help="By default 8, or 1 on a CPU.")] = None,
    response_column: Column = None,
    correct_column: Column = None,
) -> None:
    """Read existing responses with a model, grade them, and save the traces."""
    # On a CPU one text already fills the cores, so padding is all that a batch adds.
    config = options.config()
    size = batch_size or (1 if computes_on_cpu(config.device, config.device_map) else 8)
    _run(options, config, size, response=response_column, correct=correct_column)
