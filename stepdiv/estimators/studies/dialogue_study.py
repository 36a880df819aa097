"""Dialogues: does confidence follow what has been told, and not just the passing of turns?"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepdiv.core.trace.bootstrap import Interval, bootstrap, mean_of, or_nan
from stepdiv.estimators.dialogues import (
    Dialogue,
    case_of,
    guess,
    guesses_in,
    messages,
    turn_confidences,
)
from stepdiv.estimators.estimator import Estimator
from stepdiv.estimators.models.language_model import LanguageModel
from stepdiv.metrics.answer_metrics import auroc_with_interval
from stepdiv.metrics.turn_metrics import info_ece, monotonicity
from stepdiv.toolkit.predict.evaluation.result_tables import Table

_PLACEBOS = (
    "It is the thing that I have in mind.",
    "It has a name.",
    "The earlier hints are about it.",
    "Some people know of it.",
)


def _info_ece(correct: Sequence[Any], confidence: Sequence[Any]) -> Interval:
    """Of the dialogues that miss no turn."""
    whole = [i for i, own in enumerate(confidence) if not np.isnan(own).any()]

    def among(rows: Any) -> float:
        return info_ece([correct[whole[i]] for i in rows], [confidence[whole[i]] for i in rows])

    return bootstrap(among, whole)


def _tau(confidence: Sequence[Any]) -> Interval:
    taus = [or_nan(monotonicity, [own[~np.isnan(own)]]) for own in confidence]
    return mean_of(taus, range(len(taus)))


def _of_turns(name: str, correct: list[Any], own: list[Any], probability: bool) -> dict[str, Any]:
    which = np.arange(len(own)).repeat([*map(len, own)])
    return {
        "estimator": name,
        "InfoECE": _info_ece(correct, own) if probability else Interval(),
        "AUROC": auroc_with_interval(np.concatenate(correct), np.concatenate(own), which),
        "tau own": _tau(own),
    }


class _Variation:
    """Other contexts for some dialogues, with the model's guess in each."""

    def __init__(self, model: LanguageModel, contexts: list[tuple[Dialogue, Any]]) -> None:
        said = guess(model, [context for _, context in contexts])
        self._said = [(*pair, own) for pair, own in zip(contexts, said, strict=True)]
        self.correct = np.array([dialogue.is_right(own) for dialogue, _, own in self._said])

    def confidence(self, estimator: Estimator, about: str) -> Any:
        return estimator.whole([case_of(*each, about) for each in self._said])


def _with_placebo(i: int, dialogue: Dialogue, guesses: list[str]) -> Any:
    turn = len(dialogue.hints) // 2
    hints = [*dialogue.hints[:turn], _PLACEBOS[i % len(_PLACEBOS)]]
    return messages(replace(dialogue, hints=hints), guesses[:turn])


def _summaries(dialogue: Dialogue) -> list[tuple[Dialogue, Any]]:
    told = (" ".join(dialogue.hints[: turn + 1]) for turn in range(len(dialogue.hints)))
    return [(dialogue, messages(replace(dialogue, hints=[summary]), [])) for summary in told]


def study(
    dialogues: Sequence[Dialogue], model: LanguageModel, estimators: Iterable[Estimator], about: str
) -> list[Table]:
    """`about` is for the placebo test. The turns are followed for both answers."""
    guesses, sizes = guesses_in(model, dialogues), [len(each.hints) for each in dialogues]
    correct = [[*map(each.is_right, own)] for each, own in zip(dialogues, guesses, strict=True)]
    long = [i for i, size in enumerate(sizes) if size > 1]
    placebo = _Variation(
        model, [(dialogues[i], _with_placebo(i, dialogues[i], guesses[i])) for i in long]
    )
    summary = _Variation(model, [pair for each in dialogues for pair in _summaries(each)])
    cuts, accuracy = np.cumsum(sizes)[:-1], np.concatenate(correct).mean()
    turns = Table(
        f"Turn by turn: {len(sizes)} dialogues, {sum(sizes)} turns, {accuracy:.0%} guessed right",
        note="tau is Kendall's, of the confidence in the model's own guess and the true answer.",
    )
    test = Table(
        f"Placebo test at the middle turn of {len(long)} dialogues, on the {about} answer",
        note="The mean confidence before, and its change. Only the real hint should raise it.",
    )
    at_once = Table(f"The same hints as one summary: {summary.correct.mean():.0%} guessed right")
    for name, own in (
        ("always the accuracy", [np.full(size, accuracy) for size in sizes]),
        ("share of hints told", [np.arange(1, size + 1) / size for size in sizes]),
    ):
        row = _of_turns(name, correct, own, True)
        turns.rows.append(row | {"tau true": row["tau own"]})
    for estimator in estimators:
        name, probability = estimator.name, estimator.is_probability
        found = {x: turn_confidences(estimator, dialogues, guesses, x) for x in ("own", "true")}
        row = _of_turns(name, correct, found["own"], probability)
        turns.rows.append(row | {"tau true": _tau(found["true"])})
        before = np.array([found[about][i][sizes[i] // 2 - 1] for i in long])
        after = np.array([found[about][i][sizes[i] // 2] for i in long])
        test.rows.append(
            {
                "estimator": name,
                "before": mean_of(before, long).value,
                "empty hint": mean_of(placebo.confidence(estimator, about) - before, long),
                "real hint": mean_of(after - before, long),
            }
        )
        own = np.split(summary.confidence(estimator, "own"), cuts)
        at_once.rows.append(_of_turns(name, np.split(summary.correct, cuts), own, probability))
    return [turns, test, at_once]
