"""`stepdiv fit` and `stepdiv predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

import stepdiv
from stepdiv.core.trace import Trace, printable, usable
from stepdiv.toolkit.cli.terminal import Json, note, print_json, print_table, working
from stepdiv.toolkit.cli.trace_commands import RunPath, identity, trace_row, write_csv

CLASSIFIERS = "logistic, svm, forest, xgboost; mlp, gru, lstm; or steps."
Features = Annotated[
    list[str] | None,
    Option(
        "--feature", help="A group of features, or for the last four a step column. Repeatable."
    ),
]


def labelled(run: Path) -> list[Trace]:
    traces = stepdiv.load(run)
    graded = [trace for trace in traces if trace.label is not None]
    if not graded:
        raise ValueError(
            f"no trace in {run} has a label; its file needs an answer or correct column"
        )
    kept = [trace for trace in graded if usable(trace)]
    if len(kept) < len(traces):
        note(f"left out {len(traces) - len(kept)} traces that are unlabelled, empty or broken")
    return kept


def _keep(source: Path, output: Path | None) -> None:
    if output and output.exists() and source.exists() and output.samefile(source):
        raise ValueError(f"-o would overwrite {source}, which this command reads; choose another")


def fit(
    run: RunPath,
    output: Annotated[Path, Option("--output", "-o", help="The file to save the model in.")],
    classifier: Annotated[str, Option(help=CLASSIFIERS)] = "logistic",
    features: Features = None,
    risk: Annotated[
        float | None, Option(help="Fit a gate: the most that may be wrong among what it accepts.")
    ] = None,
    confidence: Annotated[float, Option(help="How sure the gate's bound is.")] = 0.95,
    json: Json = False,
) -> None:
    """Fit a classifier of right and wrong answers, or with --risk a gate."""
    from stepdiv.toolkit.classifiers.registry import make_classifier

    _keep(run, output)
    traces, estimator = labelled(run), make_classifier(classifier, features)
    if risk is not None:
        estimator = stepdiv.Gate(estimator, risk, confidence)
    with working("fitting"):
        estimator.fit(traces)
    stepdiv.save_estimator(estimator, output)
    result: dict[str, Any] = {"model": str(output), "traces": len(traces)}
    line = f"{output}: fitted on {len(traces)} traces"
    if risk is not None:
        result |= {
            name: getattr(estimator, f"{name}_") for name in ("threshold", "bound", "coverage")
        }
        line += f"; the gate accepts {estimator.coverage_:.0%} of the held-out problems"
    if json:
        print_json(result)
    else:
        echo(printable(line))


def predict(
    run: RunPath,
    model: Annotated[Path, Option(help="A file that `stepdiv fit` wrote.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a .csv table, or .safetensors traces.")
    ] = None,
    accepted_only: Annotated[
        bool, Option("--accepted-only", help="Keep only what the gate accepts.")
    ] = False,
    json: Json = False,
) -> None:
    """Give each trace's probability of being right, and a gate's verdict."""
    _keep(model, output)
    if model.is_dir():
        raise ValueError(f"{model} is a folder; here --model is a file that `stepdiv fit` wrote")
    estimator, traces = stepdiv.load_estimator(model), stepdiv.load(run)
    gated = isinstance(estimator, stepdiv.Gate)
    if accepted_only and not gated:
        raise ValueError(f"{model} is not a gate, so it accepts nothing; fit it with --risk")
    if not hasattr(estimator, "predict_proba"):
        raise ValueError(f"{model} holds a {type(estimator).__name__}, which is not a classifier")
    with working("predicting"):
        columns = {"accepted": estimator.predict(traces)} if gated else {}
        columns["probability"] = estimator.predict_proba(traces)[:, 1]
        if isinstance(
            by_step := estimator.estimator_ if gated else estimator, stepdiv.StepClassifier
        ):
            columns["predicted_first_error"] = by_step.first_error(traces)
    kept = [i for i in range(len(traces)) if not accepted_only or columns["accepted"][i]]
    verdicts = [(traces[i], {name: x[i].item() for name, x in columns.items()}) for i in kept]
    if output and output.suffix == ".safetensors":
        for trace, verdict in verdicts:
            trace.meta |= verdict
        stepdiv.save([trace for trace, _ in verdicts], output)
        note(f"wrote {len(kept)} traces to {output}")
    elif output:
        write_csv(
            [identity(t) | verdict | trace_row(t) | verdict for t, verdict in verdicts], output
        )
    rows = [identity(trace) | verdict for trace, verdict in verdicts]
    if json:
        print_json(rows)
    elif rows and not output:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if gated:
        note(f"accepted {columns['accepted'].sum()} of {len(traces)}")
