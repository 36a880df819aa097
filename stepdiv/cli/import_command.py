"""`stepdiv import`: from a log of replies to a run folder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepdiv.cli.run_commands import (
    Column,
    OwnGrader,
    Steps,
    Thinking,
    TokenClass,
    imported,
    json_or_text,
    print_summary,
    token_classes,
)
from stepdiv.cli.terminal import Json, note, progress
from stepdiv.toolkit.files.logs import LogReader, read_references
from stepdiv.toolkit.files.streams import read_replies
from stepdiv.toolkit.runs.importing import Importer


def import_log(
    file: Annotated[Path, Argument(help="JSON Lines of replies, or of tokens and logprobs.")],
    output: Annotated[Path, Option("--output", "-o", help="A new run folder.")],
    references: Annotated[
        str | None, Option(help="A file of ids and answers, if the log has no answers.")
    ] = None,
    id_column: Column = None,
    question_column: Column = None,
    answer_column: Column = None,
    correct_column: Column = None,
    grader: OwnGrader = None,
    steps: Steps = "line",
    token_class: TokenClass = None,
    thinking: Thinking = None,
    json: Json = False,
) -> None:
    """Make traces from the log-probabilities in a log, with no model."""
    own, named = imported("--grader", grader), {"answer": answer_column}
    known = None if references is None else read_references(references, named, own, id_column)
    named = {"answer": None if references else answer_column, "id": id_column}
    reader = LogReader(named | {"question": question_column, "correct": correct_column}, own)
    tracking = {"steps": json_or_text(steps), "token_classes": token_classes(token_class)}
    importer = Importer(reader, tracking | {"thinking": thinking}, known, note)
    rows = read_replies(file)
    with progress() as bar:
        task = bar.add_task("importing", total=None)
        summary = importer.fill(output, rows, lambda made: bar.update(task, completed=made))
    print_summary(output, summary, json)
