"""`stepdiv report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import stepdiv
from stepdiv.toolkit.cli.terminal import note, working
from stepdiv.toolkit.cli.trace_commands import RunPath


def report(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="An HTML file.")] = Path("report.html"),
    model: Annotated[
        Path | None, Option(help="Take the confidence from a file that `stepdiv fit` wrote.")
    ] = None,
    confidence: Annotated[
        str | None,
        Option(help='Or from a signal ("mean entropy"), a stored estimator or a meta column.'),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(help="Split by this meta column; by default difficulty or level. Repeatable."),
    ] = None,
    title: Annotated[str | None, Option(help="By default the run's name.")] = None,
) -> None:
    """Write one self-contained page of a run's figures and traces."""
    from stepdiv.report import write_report

    if model and confidence:
        raise ValueError("--model and --confidence both say what the confidence is; give only one")
    source = stepdiv.load_estimator(model) if model else confidence
    traces = stepdiv.load(run)
    with working("making the report"):
        write_report(traces, output, confidence=source, by=by, title=title or run.resolve().name)
    note(f"wrote {len(traces)} traces to {output}")
