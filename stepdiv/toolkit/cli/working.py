"""Carries out a job, and tells the user how it goes. Of several ranks, the first speaks for all."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import typer

from stepdiv.core.trace.display import printable
from stepdiv.toolkit.cli.terminal import note, print_json, progress
from stepdiv.toolkit.runner.job import Job
from stepdiv.toolkit.runner.loop import Loop, Summary
from stepdiv.toolkit.runner.ranks import assembled


def _fill(job: Job, output: Path, batch_size: int) -> Summary | None:
    bar = progress()
    task = bar.add_task("generating" if job.sampling else "scoring")
    with assembled() as team, ExitStack() as shown:

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if team.rank == 0 and not bar.live.is_started:
                shown.enter_context(bar)

        try:
            return Loop(job, batch_size, team, note, advance).fill(output)
        except KeyboardInterrupt:
            if team.rank == 0:
                note(f"stopped; the same command goes on from the batches saved in {output}")
            raise


def carry_out(job: Job, output: Path, batch_size: int, json: bool) -> None:
    summary = _fill(job, output, batch_size)
    if summary and json:
        print_json({"run": str(output), **asdict(summary)})
    elif summary:
        counts = f"{summary.right} right, {summary.wrong} wrong, {len(summary.skipped)} skipped"
        typer.echo(printable(f"{output}: {summary.traces} traces; {counts}"))
