"""`stepdiv fit`, `stepdiv predict` and `stepdiv evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

import stepdiv
from stepdiv.core.trace import printable
from stepdiv.toolkit.cli.outputs import check_output
from stepdiv.toolkit.cli.terminal import Json, note, print_json, print_table, progress, working
from stepdiv.toolkit.cli.trace_commands import CLASSIFIER_FILE, RunPath, write_csv
from stepdiv.toolkit.report.export import identity, trace_row

CLASSIFIERS = "logistic, svm, forest, xgboost; mlp, gru, lstm; or steps."
Features = Annotated[
    list[str] | None,
    Option("--feature", help="A step column, or for the first four a feature group. Repeatable."),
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
    json: Json = False,
) -> None:
    """Fit a classifier of right and wrong answers, or with --risk a gate."""
    from stepdiv.toolkit.classifiers.labels import labelled
    from stepdiv.toolkit.classifiers.registry import make_classifier

    check_output(output, run)
    traces, estimator = labelled(stepdiv.load(run)), make_classifier(classifier, features)
    if risk is not None:
        estimator = stepdiv.Gate(estimator, risk, confidence)
    with working("fitting"):
        estimator.fit(traces)
    stepdiv.save_estimator(estimator, output)
    result: dict[str, Any] = {"model": str(output), "traces": len(traces)}
    line = f"{output}: fitted on {len(traces)} traces"
    if risk is not None:
        result |= {x: getattr(estimator, f"{x}_") for x in ("threshold", "bound", "coverage")}
        line += f"; the gate accepts {estimator.coverage_:.0%} of the held-out problems"
    if json:
        print_json(result)
    else:
        echo(printable(line))


def predict(
    run: RunPath,
    file: Annotated[Path, Option(*CLASSIFIER_FILE, help="What `stepdiv fit` wrote.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .csv table, or .safetensors traces.")
    ] = None,
    accepted_only: Annotated[
        bool, Option("--accepted-only", help="Keep only what the gate accepts.")
    ] = False,
    json: Json = False,
) -> None:
    """Give each trace's probability of being right, and whether a gate accepts it."""
    from stepdiv.toolkit.evaluation.scores import predictions

    check_output(output, file, run)
    if file.is_dir():
        raise ValueError(f"{file} is a folder; this takes a file that `stepdiv fit` wrote")
    classifier, traces = stepdiv.load_estimator(file), stepdiv.load(run)
    if accepted_only and not isinstance(classifier, stepdiv.Gate):
        raise ValueError(f"{file} is not a gate, so it accepts nothing; fit it with --risk")
    with working("predicting"):
        found = predictions(classifier, traces, range(len(traces)))
    columns = {} if found.accepted is None else {"accepted": found.accepted.tolist()}
    columns["probability"] = found.values.tolist()
    if found.first_error:
        columns["predicted_first_error"] = list(found.first_error.values())
    kept = [
        (trace, {name: values[i] for name, values in columns.items()})
        for i, trace in enumerate(traces)
        if not accepted_only or columns["accepted"][i]
    ]
    if output and output.suffix == ".safetensors":
        for trace, predicted in kept:
            trace.meta |= predicted
        stepdiv.save([trace for trace, _ in kept], output)
        note(f"wrote {len(kept)} traces to {output}")
    elif output:
        write_csv([identity(t) | own | trace_row(t) | own for t, own in kept], output)
    rows = [identity(trace) | predicted for trace, predicted in kept]
    if json:
        print_json(rows)
    elif rows and not output:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if "accepted" in columns:
        note(f"accepted {sum(columns['accepted'])} of {len(traces)}")


def evaluate(
    run: RunPath,
    classifiers: Annotated[
        list[str] | None, Option("--classifier", help=f"{CLASSIFIERS} Repeatable.")
    ] = None,
    features: Features = None,
    by: Annotated[list[str] | None, Option(help="Also report by this meta column.")] = None,
    risk: Annotated[float, Option(min=0, max=1, help="The risk for the coverage.")] = 0.1,
    folds: Annotated[int, Option(min=2, help="Each holds whole problems.")] = 5,
    repeats: Annotated[int, Option(min=1, help="Of the cross-validation.")] = 1,
    seed: Annotated[int, Option(min=0, help="Of the folds.")] = 0,
    divergence_table: Annotated[
        bool, Option("--divergence-table", help="Add CSD and SFC, by measure, by classifier.")
    ] = False,
    json: Json = False,
) -> None:
    """Cross-validate classifiers, beside length and the other single signals."""
    traces = stepdiv.load(run)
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
            on_progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if json:
        print_json({name: x for name, x in asdict(found).items() if x != {} or name == "by"})
    else:
        echo(found)
