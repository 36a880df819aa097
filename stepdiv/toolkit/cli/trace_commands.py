"""`stepdiv show` and `stepdiv export`."""

import csv
import enum
import io
import json as json_module
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from stepdiv.core.trace import CUT_OFF, Trace, load, printable, replacing
from stepdiv.toolkit.cli.terminal import Json, note, out, print_json, print_steps

RunPath = Annotated[Path, Argument(help="A run folder, or a file of traces.")]

# What a spreadsheet would run. East Asian ones take the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f\ufeff]*[=+@＝＋＠－-]")
_NUMBER = re.compile(r"[+-](\d+(,\d{3})*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class Level(enum.StrEnum):
    TRACE = "trace"
    STEP = "step"
    TOKEN = "token"


def identity(trace: Trace) -> dict[str, Any]:
    return {name: getattr(trace, name) for name in ("group", "sample", "answer", "label")}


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


def trace_row(trace: Trace) -> dict[str, Any]:
    row = identity(trace) | {"finish_reason": trace.finish_reason, "broken": trace.broken}
    row |= {"tokens": trace.n_tokens, "steps": trace.n_steps}
    for name in ("entropy", "self_certainty", "logprob"):
        values = trace.tokens[name][trace.tokens["included"]] if trace.tokens else ()
        row[name] = np.mean(values) if len(values) else None
    row["text"] = trace.text
    return row | {(f"meta/{key}" if key in row else key): x for key, x in trace.meta.items()}


def _rows(traces: Sequence[Trace], by: Level) -> Iterator[dict[str, Any]]:
    for trace in traces:
        if by is Level.TRACE:
            yield trace_row(trace)
        else:
            columns = trace.to_dict("step" if by is Level.STEP else "token")
            for values in zip(*columns.values(), strict=True):
                yield identity(trace) | dict(zip(columns, values, strict=True))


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
    write_csv(list(_rows(load(run), by)), output)
