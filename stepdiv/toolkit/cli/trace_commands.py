"""`stepdiv show`, `stepdiv export` and `stepdiv report`."""

import csv
import enum
import io
import json as json_module
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import stepdiv
from stepdiv.core.trace import CUT_OFF, Trace, load, printable, replacing
from stepdiv.toolkit.cli.outputs import check_output
from stepdiv.toolkit.cli.terminal import Json, note, out, print_json, print_steps, working
from stepdiv.toolkit.report.export import identity, rows_of

RunPath = Annotated[Path, Argument(help="A run folder, or a file of traces.")]
CLASSIFIER_FILE = ("--classifier-file", "--model")

# What a spreadsheet would run. East Asian ones take the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f\ufeff]*[=+@＝＋＠－-]")
_NUMBER = re.compile(r"[+-](\d+(,\d{3})*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class Level(enum.StrEnum):
    TRACE = "trace"
    STEP = "step"
    TOKEN = "token"


def print_trace(trace: Trace) -> None:
    verdict = {True: "right", False: "wrong", None: "not graded"}[trace.label]
    notes = [f"answer {trace.answer}", verdict]
    notes += [f"expected {x}" for x in [trace.meta.get("reference")] if x and not trace.label]
    notes += ["cut off"] * (trace.finish_reason in CUT_OFF) + ["broken"] * trace.broken
    heading = f"Problem {trace.group}" + f", sample {trace.sample}" * (trace.sample > 0)
    out.print(printable(f"{heading}: {trace.meta.get('question', '')}"), style="bold")
    out.print(printable(", ".join(notes)))
    print_steps(trace)


def show(
    run: RunPath,
    problem: Annotated[str | None, Option(help="Only this problem.")] = None,
    limit: Annotated[int, Option(min=1, help="The most traces to show.")] = 10,
    json: Json = False,
) -> None:
    """Print traces step by step."""
    traces = [trace for trace in load(run) if problem in (None, str(trace.group))]
    if problem is not None and not traces:
        raise ValueError(f"{run} has no problem {problem!r}")
    if json:
        print_json([identity(t) | {"meta": t.meta, "steps": t.to_dict()} for t in traces[:limit]])
    else:
        for trace in traces[:limit]:
            print_trace(trace)
    if len(traces) > limit:
        note(f"{len(traces) - limit} more traces; see them with --limit or --problem")


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json_module.dumps(value, ensure_ascii=False)
    if isinstance(value, float | np.floating) and math.isnan(value):
        return ""
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def write_csv(rows: Sequence[dict[str, Any]], path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise ValueError(f"the output must be a .csv file, got {path}")
    names = list(dict.fromkeys(name for row in rows or [identity(Trace())] for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))
    note(f"wrote {len(rows)} rows to {path}")


def export(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="A CSV file.")],
    by: Annotated[Level, Option(help="What each row is.")] = Level.STEP,
) -> None:
    """Write a run as a table."""
    check_output(output, run)
    write_csv([row for rows in rows_of(load(run), by) for row in rows], output)


def report(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="An HTML file.")] = Path("report.html"),
    file: Annotated[
        Path | None, Option(*CLASSIFIER_FILE, help="Take the confidence from what `fit` wrote.")
    ] = None,
    confidence: Annotated[
        str | None,
        Option(help='Or from a signal ("mean entropy"), a stored confidence or a meta column.'),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(help="Split by this meta column; by default difficulty or level. Repeatable."),
    ] = None,
    title: Annotated[str | None, Option(help="By default the run's name.")] = None,
) -> None:
    """Write one self-contained page of a run's figures and traces."""
    check_output(output, run, file)
    if file and confidence:
        raise ValueError(
            "--classifier-file and --confidence both give the confidence; give only one"
        )
    source, traces = stepdiv.load_estimator(file) if file else confidence, load(run)
    title = title or run.resolve().name
    with working("making the report"):
        stepdiv.report.write_report(traces, output, confidence=source, by=by, title=title)
    note(f"wrote {len(traces)} traces to {output}")
