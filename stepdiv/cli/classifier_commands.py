"""`stepdiv fit`, `stepdiv predict` and `stepdiv evaluate`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option, echo

import stepdiv
from stepdiv.cli.classifier_file import CheckSettings, load_classifier
from stepdiv.cli.outputs import check_classifier_output, check_output
from stepdiv.cli.terminal import Json, note, print_json, print_table, progress, working
from stepdiv.cli.trace_commands import RunPath, Verdicts, traces_in
from stepdiv.core.trace import Trace, printable
from stepdiv.toolkit.files.table_files import as_part, write_table

CLASSIFIERS = "logistic, svm, forest, xgboost; mlp, gru, lstm; or steps."
Features = Annotated[
    list[str] | None,
    Option(
        "--feature",
        help="A step column; or for logistic, svm, forest and xgboost a feature group. Repeatable.",
    ),
]


def fit(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="The file to save the classifier in.")],
    classifier: Annotated[str, Option(help=CLASSIFIERS)] = "logistic",
    features: Features = None,
    risk: Annotated[
        float | None, Option(help="Fit a gate: the most that may be wrong among what it accepts.")
    ] = None,
    confidence: Annotated[float, Option(help="How sure the gate's bound is.")] = 0.95,
    labels: Annotated[
        list[str] | None,
        Option(help='"agreement" to learn with no labels; or a filled-in review list, repeatable.'),
    ] = None,
    calibrate: Annotated[
        list[Path] | None,
        Option(help="With --labels agreement: a random review list, to calibrate on. Repeatable."),
    ] = None,
    score: Annotated[
        str | None, Option(help="With --risk: gate this signal or meta column, and fit nothing.")
    ] = None,
    check_settings: CheckSettings = True,
    json: Json = False,
) -> None:
    """Fit a classifier of right and wrong answers, or with --risk a gate."""
    from stepdiv.toolkit.predict.agreement import FEWEST_ANSWERS
    from stepdiv.toolkit.predict.confidence import score_name
    from stepdiv.toolkit.predict.labels import Learnable
    from stepdiv.toolkit.predict.registry import make_classifier

    by_agreement = "agreement" in (labels or ())
    check_classifier_output(output, run, *labels or (), *calibrate or ())
    if by_agreement and set(labels or ()) != {"agreement"}:
        raise ValueError("with --labels agreement, give a review list as --calibrate")
    if calibrate and not by_agreement:
        raise ValueError("--calibrate goes with --labels agreement; other fits are calibrated")
    if score and risk is None:
        raise ValueError("--score makes a gate, so it needs --risk")
    verdicts = calibrate if by_agreement else labels
    reviewed: Any = traces_in(run, verdicts)
    traces = Learnable(reviewed, need_labels=not by_agreement)
    fitted: Any = score or make_classifier(
        classifier, features, "agreement" if by_agreement else None, check_settings
    )
    sample: list[Trace] = []
    with working("fitting"):
        if risk is None:
            fitted.fit(traces)
        else:
            fitted = stepdiv.Gate(fitted, risk, confidence, check_settings=check_settings)
            fitted.fit(traces)
        if calibrate and risk is None:
            sample = reviewed.labelled()
            fitted.calibrate(sample)
    stepdiv.save_estimator(fitted, output)
    used = getattr(fitted, "n_traces_", traces.count)
    result: dict[str, Any] = {"model": str(output), "traces": used}
    line = f"{output}: fitted on {used} traces"
    if sample:
        result["calibration_labels"] = len(sample)
        line += f", and calibrated on {len(sample)} labels"
    if (count := len(sample) or used) < FEWEST_ANSWERS:
        note(f"warning: {count} answers are too few to trust; use {FEWEST_ANSWERS} or more")
    if score_name(fitted) == "agreement":
        line += "; it predicts agreement, so it misses a mistake that the model makes every time"
    if risk is not None:
        result |= {x: getattr(fitted, f"{x}_") for x in ("threshold", "bound", "coverage")}
        line += f"; the gate accepts {fitted.coverage_:.0%} of the held-out problems"
    if json:
        print_json(result)
    else:
        echo(printable(line))


def predict(
    run: RunPath,
    file: Annotated[Path, Option("--classifier-file", help="What `stepdiv fit` wrote.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .csv or .parquet table, or .safetensors traces."),
    ] = None,
    accepted_only: Annotated[
        bool, Option("--accepted-only", help="Keep only what the gate accepts.")
    ] = False,
    check_settings: CheckSettings = True,
    json: Json = False,
) -> None:
    """Give each trace's probability of being right, and whether a gate accepts it."""
    from stepdiv.toolkit.files.export import identity, trace_rows
    from stepdiv.toolkit.predict.confidence import assess_batches, score_name

    check_output(output, file, run)
    classifier, counts, saved = load_classifier(file, check_settings), Counter[str](), []
    rows: list[dict[str, Any]] = []
    if accepted_only and not isinstance(classifier, stepdiv.Gate):
        raise ValueError(f"{file} is not a gate, so it accepts nothing; fit it with --risk")

    def batches() -> Iterator[list[tuple[Trace, dict[str, Any]]]]:
        for traces, result in assess_batches(stepdiv.scan(run), classifier):
            columns = {} if result.accepted is None else {"accepted": result.accepted.tolist()}
            columns[score_name(classifier)] = result.values.tolist()
            if isinstance(getattr(classifier, "estimator_", classifier), stepdiv.StepClassifier):
                places = range(counts["traces"], counts["traces"] + len(traces))
                columns["predicted_first_error"] = [*map(result.first_error.get, places)]
            pairs = [(t, {name: x[i] for name, x in columns.items()}) for i, t in enumerate(traces)]
            counts["unjudged"] += int(np.isnan(result.values).sum())
            counts.update(traces=len(pairs), accepted=sum(x.get("accepted", 0) for _, x in pairs))
            kept = [pair for pair in pairs if not accepted_only or pair[1]["accepted"]]
            rows.extend(identity(trace) | own for trace, own in kept if json or not output)
            yield kept

    def table(kept: list[tuple[Trace, dict[str, Any]]]) -> dict[str, Any]:
        facts = zip(kept, trace_rows([trace for trace, _ in kept]), strict=True)
        return as_part([identity(trace) | own | row | own for (trace, own), row in facts])

    with working("predicting"):
        if output and output.suffix != ".safetensors":
            note(f"wrote {write_table(map(table, batches()), output)} rows to {output}")
        else:
            for trace, own in chain.from_iterable(batches()):
                trace.meta |= own
                saved += [trace] * bool(output)
    if output and output.suffix == ".safetensors":
        stepdiv.save(saved, output)
        note(f"wrote {len(saved)} traces to {output}")
    if json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if counts["unjudged"]:
        note(f"{counts['unjudged']} traces are cut off, empty, broken or missing a signal")
    if isinstance(classifier, stepdiv.Gate):
        note(f"accepted {counts['accepted']} of {counts['traces']}")


def evaluate(
    run: RunPath,
    classifiers: Annotated[
        list[str] | None, Option("--classifier", help=f"{CLASSIFIERS} Repeatable.")
    ] = None,
    features: Features = None,
    by: Annotated[list[str] | None, Option(help="Also report by this meta column.")] = None,
    risk: Annotated[
        float, Option(min=0, max=1, help="The share of wrong answers that `cover` allows.")
    ] = 0.1,
    folds: Annotated[int, Option(min=2, help="Each holds whole problems.")] = 5,
    repeats: Annotated[int, Option(min=1, help="Of the cross-validation.")] = 1,
    seed: Annotated[int, Option(min=0, help="Of the folds.")] = 0,
    divergence_table: Annotated[
        bool,
        Option("--divergence-table", help="Also fit each classifier on each divergence alone."),
    ] = False,
    labels: Verdicts = None,
    check_settings: CheckSettings = True,
    json: Json = False,
) -> None:
    """Cross-validate classifiers, beside length and other signals."""
    traces = list(traces_in(run, labels))
    with progress() as bar:
        task = bar.add_task("cross-validating", total=None)
        found = stepdiv.evaluate(
            traces,
            classifiers=classifiers,
            features=features,
            by=by,
            risk=risk,
            folds=folds,
            repeats=repeats,
            seed=seed,
            divergence_table=divergence_table,
            check_settings=check_settings,
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if json:
        print_json({name: x for name, x in asdict(found).items() if x != {} or name == "by"})
    else:
        echo(found)
