"""Confidence tags: are the steps that a model tags low the wrong ones?"""

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv.core.scoring import split_steps
from stepdiv.core.trace.bootstrap import Interval, bootstrap, known, mean_of
from stepdiv.estimators.estimator import Estimator
from stepdiv.estimators.models.case import Case, user
from stepdiv.estimators.models.language_model import CutOff, LanguageModel, Prompt
from stepdiv.estimators.models.local import LocalModel
from stepdiv.estimators.studies.example import Example, length_baseline
from stepdiv.estimators.studies.row_values import require_some
from stepdiv.estimators.tags import TagConfidence, Tags
from stepdiv.hosts.client import Missing
from stepdiv.metrics.answer_metrics import auroc_with_interval, ece
from stepdiv.toolkit.files.problems import Problem, read_problems
from stepdiv.toolkit.predict.evaluation.result_tables import Table


def vocabulary_from(pairs: Sequence[str] | None) -> Tags:
    if not pairs:
        return Tags()
    if wrong := [pair for pair in pairs if not re.fullmatch(r".+=\s*\d*\.?\d+", pair)]:
        raise ValueError(f"--tag takes WORD=PROBABILITY, such as sure=0.9; got {wrong[0]!r}")
    return Tags({word.strip(): float(x) for word, x in (pair.rsplit("=", 1) for pair in pairs)})


def _steps(reply: str, tags: Tags | None) -> list[str]:
    """A tag on a line of its own is no step."""
    lines = split_steps(reply)
    if tags and any(map(tags.is_tag, lines)) and (parsed := tags.parse(reply)):
        return [f"{step.text} [{step.tag}]" if step.tag else step.text for step in parsed]
    return lines


def without_tags(examples: Sequence[Example], tags: Tags) -> list[Example]:
    def bare(step: str) -> str:
        parsed = tags.parse(step)
        return "\n".join(x.text for x in parsed) if any(x.tag for x in parsed) else step

    return [replace(x, case=replace(x.case, steps=[*map(bare, x.case.steps)])) for x in examples]


def _warn_of_cut_replies(replies: Sequence[str | Missing], limit: int) -> None:
    if cut := sum(isinstance(reply, CutOff) for reply in replies):
        warnings.warn(
            f"{cut} of {len(replies)} responses reached the limit of {limit} tokens, and are wrong "
            "unless they had stated their answer; raise --max-new-tokens",
            stacklevel=2,
        )


def _solve(
    model: LanguageModel, problems: Sequence[Problem], tags: Tags | None, max_new_tokens: int
) -> list[Example | Missing]:
    """The model's graded responses, with the tags' prompt or without it."""
    prompts = []
    for problem in problems:
        question = problem.question
        *earlier, last = [user(question)] if isinstance(question, str) else question
        asked = f"{last['content']}\n\n{tags.prompt if tags else 'Work step by step.'}"
        prompts.append(Prompt([*earlier, {**last, "content": asked}]))
    examples: list[Example | Missing] = []
    _warn_of_cut_replies(replies := model.write(prompts, max_new_tokens), max_new_tokens)
    for problem, prompt, reply in zip(problems, prompts, replies, strict=True):
        if isinstance(reply, Missing) or not reply.strip():
            examples.append(reply if isinstance(reply, Missing) else Missing("the reply is empty"))
            continue
        said = "\n".join(step.text for step in tags.parse(reply)) if tags else reply
        if (right := problem.grader(said, cut_off=isinstance(reply, CutOff)).correct) is None:
            examples.append(Missing("the grader cannot tell whether the reply is right"))
            continue
        examples.append(Example(Case(prompt.messages, _steps(reply, tags)), right))
    return examples


def solve_twice(
    source: str,
    limit: int | None,
    model: LanguageModel,
    tags: Tags,
    max_new_tokens: int,
    **reading: Any,
) -> tuple[list[Example], list[Example], list[str]]:
    """The same problems' responses with tags and without, and why any row was left out."""
    read = read_problems(source, reading.pop("named", None), scoring=False, limit=limit, **reading)
    problems = [each for each in read.problems if each.grader.reference is not None]
    faults = read.faults + [
        f"{each.place}: it has no answer" for each in read.problems if each.grader.reference is None
    ]
    read.check_gradable()
    tagged, untagged = [], []
    both = (_solve(model, problems, own, max_new_tokens) for own in (tags, None))
    for problem, one, other in zip(problems, *both, strict=True):
        if isinstance(one, Example) and isinstance(other, Example):
            tagged.append(one)
            untagged.append(other)
        else:
            why = next(each.reason for each in (one, other) if isinstance(each, Missing))
            faults.append(f"{problem.place}: {why}")
    require_some(tagged, source, faults)
    return tagged, untagged, faults


def _error_rates(source: str, tags: Tags, examples: Sequence[Example], found: Any) -> list[Any]:
    """`found` has the tag of each step of each example."""
    steps = []
    for each, own in zip(examples, found, strict=True):
        labels = [each.correct] * len(own) if each.step_labels is None else each.step_labels
        steps += [(tag, not right, each.problem) for tag, right in zip(own, labels, strict=False)]
    rows = []
    for name in (*tags.vocabulary, None):
        own = [step for step in steps if step[0] == name]
        rate = mean_of([step[1] for step in own], [step[2] for step in own])
        rows.append({"tags": source, "tag": name or "(none)", "steps": len(own), "wrong": rate})
    return rows


def _calibration(name: str, examples: Sequence[Example], found: Any, probability: bool) -> Any:
    p, right, problems = known(found, [x.correct for x in examples], [x.problem for x in examples])
    error = bootstrap(lambda i: ece(right[i], p[i]), problems) if probability else Interval()
    area = auroc_with_interval(right, p, problems)
    return {"confidence": name, "n": len(p), "AUROC": area, "ECE": error}


def study(
    tagged: Sequence[Example],
    untagged: Sequence[Example],
    model: LanguageModel,
    tags: Tags,
    baselines: Iterable[Estimator],
) -> list[Table]:
    cases, names = [each.case for each in tagged], list(tags.vocabulary)
    values = np.array(list(tags.vocabulary.values()))
    by_value = {value: name for name, value in tags.vocabulary.items()}
    steps = {"written": TagConfidence(tags=tags).by_step(cases)}
    found = {"written": [[*map(by_value.get, own)] for own in steps["written"]]}
    if isinstance(model, LocalModel):
        shares = tags.distribution(model, cases)
        steps["from logits"] = [own @ values for own in shares]
        found["from logits"] = [
            [None if np.isnan(p[0]) else names[p.argmax()] for p in own] for own in shares
        ]
    rates = Table(
        f"Error rate of each tag: {sum(len(case.steps) for case in cases)} steps",
        [row for source, own in found.items() for row in _error_rates(source, tags, tagged, own)],
        "A step with no label of its own counts as wrong if its response's answer is.",
    )
    accuracy = [np.mean([each.correct for each in own]) for own in (tagged, untagged)]
    rows = [
        _calibration(f"lowest tag, {source}", tagged, [*map(np.fmin.reduce, own)], True)
        for source, own in steps.items()
    ]
    length, lengths = length_baseline(untagged, [model])
    for name, confidence, probability in (
        ("always the accuracy", np.full(len(untagged), accuracy[1]), True),
        (length, [own.sum() for own in lengths], False),
        *((x.name, x.whole([each.case for each in untagged]), x.is_probability) for x in baselines),
    ):
        rows.append(_calibration(f"untagged: {name}", untagged, confidence, probability))
    title = (
        f"Calibration: {len(tagged)} tagged responses, {accuracy[0]:.0%} right; "
        f"{len(untagged)} untagged, {accuracy[1]:.0%} right"
    )
    return [rates, Table(title, rows)]
