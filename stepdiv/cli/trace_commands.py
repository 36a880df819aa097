"""`stepdiv show`, `stepdiv export`, `stepdiv review` and `stepdiv report`."""

import enum
import heapq
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import stepdiv
from stepdiv.cli.classifier_file import CheckSettings, load_classifier
from stepdiv.cli.outputs import check_output
from stepdiv.cli.terminal import (
    Json,
    note,
    out,
    print_json,
    print_legend,
    print_shade_key,
    print_steps,
    working,
)
from stepdiv.core.trace import (
    Trace,
    departures,
    in_batches,
    marked_step,
    number,
    printable,
    scan,
    shortened,
)
from stepdiv.toolkit.files.questions import question_and_chat
from stepdiv.toolkit.files.table_files import as_part, write_table

if TYPE_CHECKING:
    from stepdiv.toolkit.predict.review import Doubt

RunPath = Annotated[Path, Argument(help="A run folder, or a file of traces.")]
ClassifierFile = Annotated[
    Path | None, Option("--classifier-file", help="Take the confidence from what `fit` wrote.")
]
Verdicts = Annotated[
    list[Path] | None,
    Option("--labels", help="A review list, whose verdicts replace the labels. Repeatable."),
]


def traces_in(run: Path, verdicts: Sequence[Path | str] | None = None) -> Iterable[Trace]:
    """They are read a shard at a time, in each loop over them."""
    if not verdicts:
        return scan(run)
    from stepdiv.toolkit.predict.selection_bias import Reviewed

    return Reviewed(scan(run), *verdicts)


class Level(enum.StrEnum):
    TRACE = "trace"
    STEP = "step"
    TOKEN = "token"


def _outcome(trace: Trace) -> list[str]:
    notes = ["no answer" if trace.answer is None else f"answer {trace.answer}"]
    notes.append({True: "right", False: "wrong", None: "not graded"}[trace.label])
    if not trace.label and (reference := trace.meta.get("reference")) not in (None, ""):
        notes.append(f"expected {reference}")
    return notes + ["cut off"] * trace.cut_off + ["broken"] * trace.broken


def _print_heading(names: list[str], trace: Trace) -> None:
    if trace.sample:
        names = [*names, f"sample {trace.sample}"]
    question, _ = question_and_chat(trace)
    question = question if question == trace.meta.get("question") else shortened(question, 1000)
    out.print(printable(", ".join(names) + (f": {question}" if question else "")), style="bold")


def _verdict(doubt: "Doubt") -> str:
    from stepdiv.toolkit.predict.confidence import why_unjudged

    why = why_unjudged(doubt.trace)
    line = f"cannot be judged: {why}" if why else f"confidence {number(doubt.confidence)}"
    return line + (f"; least sure of {doubt.span.text!r}" if doubt.span else "")


def print_traces(traces: dict[int, Trace]) -> None:
    """They are given by their positions in the run, which name those that have no problem."""
    doubts = stepdiv.review([*traces.values()], budget=1.0)
    for position, doubt in zip(traces, sorted(doubts, key=lambda x: x.index), strict=True):
        trace = doubt.trace
        name = f"Trace {position}" if trace.group is None else f"Problem {trace.group}"
        _print_heading([name], trace)
        out.print(printable(", ".join(_outcome(trace))))
        print_steps(trace)
        out.print(printable(_verdict(doubt)), end="\n\n")
    print_legend(
        traces.values(),
        "shakiest: the most uncertain step, which is often a matter of wording",
        "confidence: the default one, which is no probability; nearer 0 is surer",
        "least sure of: the least likely of its numbers and its answer, or else of its words",
    )


def _print_compared(traces: dict[int, Trace]) -> None:
    """They are given by their positions in the run. Only a labelled one is taken for an answer."""
    darkest = departures.darkest_kl(traces.values())
    out.print(printable(f"Comparing {departures.models_in_words(traces.values())}"))
    print_shade_key(darkest)
    for position, trace in traces.items():
        names = [f"Trace {position}"]
        if trace.group is not None:
            names.append(f"{'id' if trace.label is None else 'problem'} {trace.group}")
        _print_heading(names, trace)
        compared = departures.is_compared(trace)
        notes = [departures.figures_in_words(trace) if compared else "nothing was compared"]
        out.print(printable(", ".join(notes if trace.label is None else notes + _outcome(trace))))
        print_steps(trace, darkest)
        if compared:
            step = marked_step(trace)[0] or 0
            out.print(f"in step {step}: {departures.highest_tokens(trace, step)}", end="\n\n")
    print_legend(traces.values())


def _as_json(position: int, trace: Trace) -> dict[str, Any]:
    from stepdiv.toolkit.files.export import identity

    facts = identity(trace) | {"meta": trace.meta, "steps": trace.to_dict()}
    if not departures.is_compared(trace):
        return facts
    figures = departures.comparison_of(trace).summary()
    return facts | {"trace": position, "comparison": figures, "tokens": trace.to_dict("token")}


def show(
    run: RunPath,
    problem: Annotated[str | None, Option(help="Only this problem.")] = None,
    limit: Annotated[int, Option(min=1, help="The most traces to show.")] = 10,
    doubtful: Annotated[bool, Option("--doubtful", help="Show the most doubtful first.")] = False,
    json: Json = False,
) -> None:
    """
    Print traces step by step.

    Those of a comparison come by their KL, the highest first.
    """
    kept, seen, total = list[tuple[int, Trace]](), 0, 0
    for batch in in_batches(scan(run)):
        wanted = [
            (position, trace)
            for position, trace in enumerate(batch, seen)
            if problem is None or (trace.group is not None and str(trace.group) == problem)
        ]
        kept, seen, total = kept + wanted, seen + len(batch), total + len(wanted)
        if doubtful:
            kept = [kept[x.index] for x in stepdiv.review([t for _, t in kept], budget=limit)]
        else:
            kept = heapq.nsmallest(limit, kept, key=lambda pair: departures.rank(pair[1]))
    traces = [trace for _, trace in kept]
    if problem is not None and not traces:
        raise ValueError(f"{run} has no problem {problem!r}")
    if json:
        print_json([_as_json(*pair) for pair in kept])
    elif any(map(departures.is_compared, traces)):
        _print_compared(dict(kept))
    elif traces:
        print_traces(dict(kept))
    if total > limit:
        note(f"{total - limit} more traces; see them with --limit or --problem")


def export(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="A .csv or .parquet file.")],
    by: Annotated[Level, Option(help="What each row is.")] = Level.STEP,
    labels: Verdicts = None,
) -> None:
    """
    Write a run as a table.

    In a CSV, text that a spreadsheet would take for a formula gets a leading '.
    """
    from stepdiv.toolkit.files.export import parts_of

    check_output(output, run, *labels or ())
    note(f"wrote {write_table(parts_of(traces_in(run, labels), by), output)} rows to {output}")


def _budget(text: str) -> float:
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float(text) if "." in text else int(text)
    except ValueError:
        raise ValueError(f"--budget takes a share such as 5%, or a count; got {text!r}") from None


def review(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="A new CSV file.")] = Path("review.csv"),
    budget: Annotated[str, Option(help="A share such as 5%, or a count.")] = "5%",
    file: ClassifierFile = None,
    random: Annotated[
        bool, Option("--random", help="List a random sample, as calibration and gates need.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Of that sample.")] = 0,
    check_settings: CheckSettings = True,
) -> None:
    """List the answers that are most worth a look, with a column for your verdicts."""
    from stepdiv.toolkit.predict.confidence import score_name
    from stepdiv.toolkit.predict.review import doubts, review_row

    check_output(output, run, file)
    if output.exists():
        raise ValueError(f"{output} exists, and may hold verdicts; choose another name with -o")
    classifier = load_classifier(file, check_settings)
    found = doubts(scan(run), classifier, _budget(budget), seed if random else None)
    rows = {rank: review_row(doubt, score_name(classifier)) for rank, doubt in found}
    write_table([as_part([rows[rank] for rank in sorted(rows)])], output)
    use = "as --calibrate or --labels" if random else "to `export` or `report` as --labels"
    note(f'wrote {len(rows)} answers to {output}; fill in "verdict", and give the file {use}')


def report(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="An HTML file.")] = Path("report.html"),
    file: ClassifierFile = None,
    confidence: Annotated[
        str | None,
        Option(help='Or from a signal ("mean entropy"), a stored confidence or a meta column.'),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(help="Split by this meta column; by default difficulty or level. Repeatable."),
    ] = None,
    title: Annotated[str | None, Option(help="By default the run's name.")] = None,
    labels: Verdicts = None,
    check_settings: CheckSettings = True,
) -> None:
    """Write one self-contained page of a run's figures and traces."""
    check_output(output, run, file, *labels or ())
    if file and confidence:
        raise ValueError(
            "--classifier-file and --confidence both give the confidence; give only one"
        )
    source, traces = load_classifier(file, check_settings) or confidence, [*traces_in(run, labels)]
    title = title or run.resolve().name
    with working("making the report"):
        stepdiv.report.write_report(traces, output, confidence=source, by=by, title=title)
    note(f"wrote {len(traces)} trace{'s' * (len(traces) != 1)} to {output}")
