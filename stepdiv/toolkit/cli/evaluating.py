"""`stepdiv evaluate`."""

from typing import Annotated, Any

from typer import Option

from stepdiv.core.ops.layout import MEASURES
from stepdiv.toolkit.cli.classifier_commands import CLASSIFIERS, Features, labelled
from stepdiv.toolkit.cli.terminal import Json, print_json, print_table, progress
from stepdiv.toolkit.cli.trace_commands import RunPath

_HEADINGS = {
    "pr_auc": "PR",
    "f1": "F1",
    "ece": "ECE",
    "fpr_at_90_recall": "FPR",
    "coverage_at_risk": "cover",
}


def _two(value: float) -> str:
    return "-" if value != value else f"{value:.2f}"


def _with_interval(row: dict[str, Any], name: str) -> str:
    return f"{_two(row[name])} ({'–'.join(map(_two, row[f'{name}_interval']))})"


def _print_scores(title: str, part: dict[str, Any]) -> None:
    rows = [
        [
            name + f" ({row['missing']} missing)" * bool(row["missing"]),
            _with_interval(row, "auroc"),
            *(_two(row[key]) for key in _HEADINGS),
        ]
        for name, row in part["scores"].items()
    ]
    counts = f"{part['traces']} traces of {part['problems']} problems, {part['right']} right"
    print_table(["score", "AUROC (95%)", *_HEADINGS.values()], rows, title + counts)


def _print(report: dict[str, Any]) -> None:
    _print_scores("", report)
    print(
        "PR (its area) and F1 are for finding right answers. FPR is the share of right answers\n"
        "flagged when 90% of wrong ones are. cover is the most that can be accepted at "
        f"{report['risk']:.0%} risk.\n"
    )
    for column, parts in report["by"].items():
        for value, part in parts.items():
            _print_scores(f"{column} = {value}: ", part)
    if found := report.get("first_error"):
        rows = [
            [
                name,
                _with_interval(x, "f1"),
                _two(x["accuracy_on_flawed"]),
                _two(x["accuracy_on_clean"]),
            ]
            for name, x in found.items()
        ]
        print_table(["guess", "F1 (95%)", "flawed", "clean"], rows, "The first wrong step")
    if table := report.get("divergences"):
        for metric in ("auroc", "f1"):
            rows = [[name, *(_two(x[metric]) for x in row.values())] for name, row in table.items()]
            title = f"{metric.upper()} from one divergence alone"
            print_table(["divergence", *next(iter(table.values()))], rows, title)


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
    from stepdiv.toolkit.classifiers.registry import OF_RESPONSES, make_classifier
    from stepdiv.toolkit.evaluation import evaluate as studies
    from stepdiv.toolkit.evaluation.cross_validation import CrossValidation

    validation = CrossValidation(labelled(run), folds, repeats, seed)
    estimators = {
        "worst step's classifier" if name == "steps" else f"{name} classifier": make_classifier(
            name, features
        )
        for name in classifiers or ["logistic"] + ["steps"] * (not features)
    }
    tables = ["csd", "sfc"] if all(trace.sfc for trace in validation.traces) else ["csd"]
    columns = [f"{table}/{measure}" for table in tables for measure in MEASURES] * divergence_table
    tabled = classifiers or OF_RESPONSES
    with progress() as bar:
        task = bar.add_task("cross-validating", total=len(estimators) + len(columns) * len(tabled))
        report = studies.compare(validation, estimators, risk, by or (), lambda: bar.advance(task))
        if columns:
            table = studies.divergence_table(validation, columns, tabled, lambda: bar.advance(task))
            report["divergences"] = table
    if json:
        print_json(report)
    else:
        _print(report)
