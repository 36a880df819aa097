"""Robustness of a judge: does its confidence hold when only the words change?"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stepdiv.core.trace.bootstrap import bootstrap, known
from stepdiv.estimators.estimator import Estimator
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.language_model import LanguageModel
from stepdiv.estimators.perturbations import IMAGE_CHANGES, REWRITES, perturb_image, rewrite
from stepdiv.estimators.studies.example import Example, labelled_steps
from stepdiv.hosts.client import Missing
from stepdiv.metrics.answer_metrics import auroc_with_interval
from stepdiv.metrics.judge_metrics import ccs, crs, css
from stepdiv.toolkit.predict.evaluation.result_tables import Table

KINDS = ("supplied", *REWRITES, "images")


class Pair(NamedTuple):
    example: int
    step: int
    perturbed: Case


def choose_kinds(examples: Sequence[Example], named: Sequence[str] | None) -> list[str]:
    if wrong := [kind for kind in named or () if kind not in KINDS]:
        raise ValueError(f"--change takes {', '.join(KINDS)}; got {wrong[0]!r}")
    has = {
        "supplied": any(each.perturbed for each in examples),
        "images": any(each.case.images for each in examples),
    }
    if lacking := [kind for kind in named or () if not has.get(kind, True)]:
        raise ValueError(f"--change {lacking[0]} has nothing to work on: no row has such a column")
    usual = ["supplied"] if has["supplied"] else [*REWRITES, *["images"] * has["images"]]
    return list(dict.fromkeys(named or usual))


def _changed(i: int, original: Case, perturbed: Case) -> list[Pair]:
    """The steps that were perturbed, or all of them if the images were."""
    both = enumerate(zip(original.steps, perturbed.steps, strict=True))
    steps = [
        n for n, (a, b) in both if a.strip() != b.strip() or original.images != perturbed.images
    ]
    return [Pair(i, step, perturbed) for step in steps]


def _with_changed_images(i: int, case: Case) -> Case:
    kind = IMAGE_CHANGES[i % len(IMAGE_CHANGES)]
    return replace(case, images=[perturb_image(x, kind, i) for x in case.images] or case.images)


def _reworded(case: Case, rewrites: Iterator[str | Missing]) -> Case:
    """A step whose rewrite was rejected stays as it is."""
    both = zip(case.steps, rewrites, strict=False)
    return replace(case, steps=[new if isinstance(new, str) else old for old, new in both])


def perturb(
    examples: Sequence[Example], kind: str, rewriter: Callable[[], LanguageModel]
) -> tuple[list[Pair], Counter[str]]:
    """The pairs, and why rewrites were rejected."""
    cases, rejected = [each.case for each in examples], Counter[str]()
    if kind == "supplied":
        others = [each.perturbed or each.case for each in examples]
    elif kind == "images":
        others = [_with_changed_images(i, case) for i, case in enumerate(cases)]
    else:
        made = rewrite(rewriter(), [step for case in cases for step in case.steps], kind)
        rejected.update(each.reason for each in made if isinstance(each, Missing))
        left = iter(made)
        others = [_reworded(case, left) for case in cases]
    pairs = [pair for i, other in enumerate(others) for pair in _changed(i, cases[i], other)]
    return pairs, rejected


def _error_types(example: Example) -> list[str]:
    """One for each labelled step."""
    size = 0 if example.step_labels is None else len(example.step_labels)
    return list(example.error_types[:size]) or ["unnamed"] * size


def _steadiness(before: Any, after: Any, groups: Any) -> dict[str, Any]:
    _, before, after, groups = known(before + after, before, after, groups)
    parts = vars(crs(before, after)) if len(before) else {}
    return {
        "pairs": len(before),
        "CRS": bootstrap(lambda rows: crs(before[rows], after[rows]), groups),
        **{name.upper(): parts.get(name, np.nan) for name in ("ccr", "accm", "sccr")},
    }


def study(
    examples: Sequence[Example], pairs: dict[str, list[Pair]], judges: Iterable[Estimator]
) -> list[Table]:
    kinds = np.array([kind for each in examples for kind in _error_types(each)])
    steady = Table(
        f"Robustness, on {len(examples)} responses",
        note="A judge that always says the same has a CRS of 1, so read it beside CSS.",
    )
    nothing = [np.zeros(len(each.case.steps)) for each in examples]
    right, _, groups = labelled_steps(examples, nothing)
    sensitive = Table(f"Sensitivity, on {len(right)} labelled steps, {int(right.sum())} right")
    calibrated = Table("Calibration, on the same steps")

    def add(name: str, found: Any) -> None:
        p, labels, problems, types = known(found, right, groups, kinds)
        sensitivity = bootstrap(
            lambda i: css(labels[i], p[i], types[i].tolist()), problems, classes=labels
        )
        drops, errors = {}, {}
        if not np.isnan(sensitivity.value):
            if set(types[~labels]) != {"unnamed"}:
                drops = {f"drop: {k}": x for k, x in css(labels, p, types.tolist()).drops.items()}
            parts = ccs(labels, p)
            errors = {"ECE": parts.ece, "on right": parts.ece_right, "on wrong": parts.ece_wrong}
        area = auroc_with_interval(labels, p, problems)
        sensitive.rows.append({"judge": name, "CSS": sensitivity, **drops, "AUROC": area})
        calibration = bootstrap(lambda i: ccs(labels[i], p[i]), problems, classes=labels)
        calibrated.rows.append({"judge": name, "CCS": calibration, **errors})

    add("always the base rate", np.full(len(right), right.sum() / max(len(right), 1)))
    for judge in judges:
        steps = judge.by_step([each.case for each in examples])
        add(judge.name, labelled_steps(examples, steps)[1])
        for kind, own in pairs.items():
            before = np.array([steps[pair.example][pair.step] for pair in own])
            others = {pair.example: pair.perturbed for pair in own}
            judged = dict(zip(others, judge.by_step(others.values()), strict=True))
            after = np.array([judged[pair.example][pair.step] for pair in own])
            row = _steadiness(before, after, [examples[pair.example].problem for pair in own])
            steady.rows.append({"judge": judge.name, "change": kind} | row)
    return [steady, sensitive, calibrated] if len(right) else [steady]
