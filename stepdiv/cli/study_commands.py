"""`stepdiv study`."""

import hashlib
import json as json_format
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from stepdiv.cli.estimator_options import TRAINED, EstimatorLoader, EstimatorOptions
from stepdiv.cli.help_pages import Command, Group
from stepdiv.cli.option_groups import with_option_groups
from stepdiv.cli.outputs import check_output
from stepdiv.cli.run_commands import Column, Limit, OwnGrader, Split, imported
from stepdiv.cli.terminal import Json, as_plain, note, print_json, working
from stepdiv.cli.trace_commands import RunPath
from stepdiv.core.trace import load, replacing
from stepdiv.toolkit.predict.evaluation.result_tables import Table

app = typer.Typer(
    cls=Group,
    help="Measure estimators, or ways of voting, on labelled responses.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[
    Path,
    Option("--output", "-o", help="A folder for the results. An interrupted study goes on."),
]
Responses = Annotated[str, Argument(help="Labelled responses: a file, a run, or CoQA's layout.")]


@dataclass(frozen=True)
class InputOptions:
    limit: Limit = None
    split: Split = None
    question_column: Column = None
    answer_column: Column = None
    options_column: Column = None
    response_column: Column = None
    correct_column: Column = None
    grader: OwnGrader = None

    def reading(self) -> dict[str, Any]:
        """For `read_problems`."""
        named = {k.removesuffix("_column"): x for k, x in vars(self).items() if "_column" in k}
        return {"named": named, "split": self.split, "grader": imported("--grader", self.grader)}


def _skipped(faults: Sequence[str]) -> None:
    for fault in faults:
        note(f"skipped {fault}")


def _counts(title: str, counts: Mapping[str, int]) -> list[Table]:
    rows = [{"count": count, "because": reason} for reason, count in counts.items()]
    return [Table(title, rows)] if rows else []


def _show(tables: Sequence[Table], json: bool, path: Path | None = None, **about: Any) -> None:
    def record(row: dict[str, Any]) -> dict[str, Any]:
        return {name: x._asdict() if hasattr(x, "_asdict") else x for name, x in row.items()}

    listed = [{"title": table.title, "rows": [*map(record, table.rows)]} for table in tables]
    records = {"format": "stepdiv.study", "format_version": 1, **about, "tables": listed}
    if path:
        with replacing(path) as file:
            file.write(json_format.dumps(as_plain(records), indent=1).encode())
    if json:
        print_json(records)
    else:
        print(*tables, "In brackets: 95% bootstrap intervals, with whole problems drawn.", sep="\n")


@contextmanager
def _study(
    name: str,
    file: str,
    options: EstimatorOptions,
    folder: Path,
    json: bool,
    usual: Sequence[str],
    *others: Any,
) -> Iterator[tuple[EstimatorLoader, list[Table]]]:
    """
    Gives the loader and a list for the tables, which are then saved and shown.

    If the folder has this study with other estimators, they stay in it. Their replies are cached.
    """
    from stepdiv.estimators.estimator import MissingValuesWarning

    check_output(path := folder / f"{name}.json", file)
    free = ("estimator", "batch_size", "device", "device_map")
    asked = {k: x for k, x in vars(options).items() if k not in free}
    command = hashlib.sha256(repr([Path(file).name, asked, others]).encode()).hexdigest()[:16]
    loader, tables = EstimatorLoader(options, usual, folder / "cache.sqlite"), list[Table]()
    if path.exists() and (before := json_format.loads(path.read_bytes())).get("command") == command:
        loader.names = list(dict.fromkeys([*before["estimators"], *loader.names]))
    if name != "steps":
        loader.refuse(TRAINED, "learns from labelled steps, so only `study steps` has it")
    folder.mkdir(parents=True, exist_ok=True)
    with loader.progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", MissingValuesWarning)  # they get a table
        yield loader, tables
    if missing := loader.missing():
        tables.append(Table("Missing values, which the figures leave out", missing))
    _show(tables, json, path, command=command, estimators=loader.names)


@app.command(cls=Command)
@with_option_groups
def steps(
    file: Responses,
    options: EstimatorOptions,
    output: Folder,
    given: InputOptions,
    json: Json = False,
) -> None:
    """Each confidence estimator on a response's worst step, against the whole response."""
    usual = ["self_certainty", "p_true", "p_sufficient", "verbalized", "judge", *TRAINED]
    with _study("steps", file, options, output, json, usual, given) as (loader, tables):
        from stepdiv.estimators.studies.example_files import read_examples
        from stepdiv.estimators.studies.step_study import study

        examples, faults = read_examples(file, given.limit, lambda: loader.model, **given.reading())
        _skipped(faults)
        tables += study(examples, loader.estimators())


@app.command(cls=Command)
@with_option_groups
def dialogues(
    file: Annotated[str, Argument(help="Answers with their clues, or secrets to play games on.")],
    options: EstimatorOptions,
    output: Folder,
    limit: Limit = None,
    split: Split = None,
    about: Annotated[str, Option(help="The placebo test's answer: own or true.")] = "own",
    turns: Annotated[int, Option(min=1, help="The most that a game may take.")] = 10,
    json: Json = False,
) -> None:
    """Confidence after each turn: calibration, its rise, a placebo, and a summary instead."""
    if about not in ("own", "true"):
        raise ValueError(f"--about takes own or true, got {about!r}")
    usual = ["p_true", "p_sufficient", "verbalized"]
    with _study("dialogues", file, options, output, json, usual, limit, split, about, turns) as (
        loader,
        tables,
    ):
        from stepdiv.estimators import play
        from stepdiv.estimators.studies.clues import read_dialogues
        from stepdiv.estimators.studies.dialogue_study import study

        read, faults = read_dialogues(file, limit, split)
        _skipped(faults)
        given, dropped = [each for each in read if each.hints], Counter[str]()
        if secrets := [each for each in read if not each.hints]:
            check_output(output / "games.jsonl", file)
            won, dropped = play(loader.model, loader.model, secrets, turns)
            with replacing(output / "games.jsonl") as games:
                games.writelines(json_format.dumps(asdict(game)).encode() + b"\n" for game in won)
            given += won
        if not given:
            why = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
            raise ValueError(f"no game was won in {turns} turns ({why}); try an abler model")
        tables += study(given, loader.model, loader.estimators(), about)
        tables += _counts("Games that were dropped", dropped)


@app.command(cls=Command)
@with_option_groups
def robustness(
    file: Responses,
    options: EstimatorOptions,
    output: Folder,
    given: InputOptions,
    change: Annotated[
        list[str] | None,
        Option(
            help="Repeatable: supplied, synonyms, syntax, images. By default the file's own "
            "pairs, or if it has none the other three."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """A judge's robustness, sensitivity and calibration. --model writes the rewordings."""
    with _study("robustness", file, options, output, json, ["judge"], given, change) as (
        loader,
        tables,
    ):
        from stepdiv.estimators.studies.example_files import read_examples
        from stepdiv.estimators.studies.robustness_study import choose_kinds, perturb, study

        loader.refuse(
            ["self_certainty", "reward_model"], "gives no probability, which this study needs"
        )
        examples, faults = read_examples(file, given.limit, lambda: loader.model, **given.reading())
        _skipped(faults)
        kinds = choose_kinds(examples, change)
        made = {kind: perturb(examples, kind, lambda: loader.model) for kind in kinds}
        tables += study(examples, {k: pairs for k, (pairs, _) in made.items()}, loader.estimators())
        rejected = {f"{k}: {why}": n for k, (_, own) in made.items() for why, n in own.items()}
        tables += _counts("Rewrites that were rejected", rejected)


@app.command(cls=Command)
@with_option_groups
def tags(
    file: Annotated[str, Argument(help="Problems with their answers.")],
    options: EstimatorOptions,
    output: Folder,
    given: InputOptions,
    tag: Annotated[
        list[str] | None, Option(help="WORD=PROBABILITY, repeated from the surest tag down.")
    ] = None,
    existing: Annotated[
        bool, Option("--existing", help="The file has labelled responses; generate none.")
    ] = False,
    json: Json = False,
) -> None:
    """The error rate of each confidence tag, and their calibration against no tags."""
    with _study(
        "tags", file, options, output, json, ["verbalized", "p_true"], given, tag, existing
    ) as (loader, tables):
        from stepdiv.estimators.studies import tag_study
        from stepdiv.estimators.studies.example_files import read_examples

        loader.refuse(["written_tags", "tag_logits"], "is in this study already")
        vocabulary = tag_study.vocabulary_from(tag)
        if existing:
            tagged, faults = read_examples(
                file, given.limit, lambda: loader.model, **given.reading()
            )
            untagged = tag_study.without_tags(tagged, vocabulary)
        else:
            tagged, untagged, faults = tag_study.solve_twice(
                file,
                given.limit,
                loader.model,
                vocabulary,
                options.max_new_tokens,
                **given.reading(),
            )
        _skipped(faults)
        tables += tag_study.study(tagged, untagged, loader.model, vocabulary, loader.estimators())


@app.command(cls=Command)
def votes(
    run: RunPath,
    window: Annotated[int, Option(min=1, help="DeepConf's, in tokens.")] = 2048,
    warm_up: Annotated[int, Option(min=1, help="The samples that set the online cut.")] = 16,
    plot: Annotated[
        Path | None, Option(help="Draw accuracy against tokens in this .png, .svg or .pdf file.")
    ] = None,
    json: Json = False,
) -> None:
    """Each way of choosing among a problem's samples, beside the majority vote."""
    from stepdiv.toolkit.predict.evaluation.voting_study import study

    check_output(plot, run)
    traces = load(run)
    with working("voting"):
        tables = study(traces, window, warm_up)
    _show(tables, json)
    if plot:
        from stepdiv.report.drawing import draw
        from stepdiv.report.vote_chart import accuracy_by_tokens

        figure: Any = draw(accuracy_by_tokens(tables[0].rows), None).figure
        with replacing(plot) as file:
            figure.savefig(file, format=plot.suffix[1:], dpi=150)
