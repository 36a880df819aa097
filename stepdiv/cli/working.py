"""Carries out a job, and tells the user how it goes."""

from pathlib import Path

import typer

from stepdiv.cli.terminal import note, print_json, progress
from stepdiv.runs.job import Job
from stepdiv.runs.loop import Run


def carry_out(job: Job, output: Path, batch_size: int, json: bool) -> None:
    read = job.read()
    run = Run(output, job.settings())
    faults, problems = read.faults, run.still_to_do(read.problems)
    for fault in faults:
        note(f"skipped {fault}")
    if problems:
        note(f"loading {job.setup.model}")
        work = job.work(job.setup.start())
        with progress() as bar:
            task = bar.add_task("generating" if job.sampling else "scoring", total=len(problems))
            for done, skipped in run.work_through(problems, work, batch_size):
                bar.advance(task, done)
                if skipped:
                    note(f"skipped {skipped}")
                    faults.append(skipped)
    if not run.labels:
        raise ValueError(f"no row of {job.source} could be used; {faults[0]}")
    right, wrong = run.labels.count(True), run.labels.count(False)
    if json:
        counts = {"traces": len(run.labels), "right": right, "wrong": wrong}
        print_json({"run": str(run.path), **counts, "skipped": faults})
    else:
        counts_text = f"{right} right, {wrong} wrong, {len(faults)} skipped"
        typer.echo(f"{run.path}: {len(run.labels)} traces; {counts_text}")
