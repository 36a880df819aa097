"""How far a problem's samples agree, which can stand in for labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from stepdiv.core.answers import final_answer
from stepdiv.core.answers.equivalence import same_answer
from stepdiv.core.trace import Floats, Trace, usable
from stepdiv.metrics.arguments import Indices
from stepdiv.toolkit.predict.confidence import UNKNOWN_ANSWER, why_unjudged

Same = Callable[[str, str], bool]

_GIVEN_UP = ("confidence", "interrupted")

FEWEST_ANSWERS = 30
"""A fit on fewer is not to be trusted."""


class NoAgreement(ValueError):
    """These samples' agreement has nothing to teach."""


def answer_of(trace: Trace, same: Same | None = None) -> str | None:
    """What a sample votes with, if it has a vote. `same` is given the whole texts."""
    reason = why_unjudged(trace)
    if reason == "cut off" and usable(trace):
        # Release 0.1.0 stored any number for an answer, so the text is asked and not `answer`.
        if trace.finish_reason in _GIVEN_UP or not final_answer(trace.answer_text, cut_off=True):
            return None
    elif reason not in (None, UNKNOWN_ANSWER):
        return None
    if same:
        return trace.answer_text.strip() or trace.answer
    if trace.answer_start is None:  # an earlier release's, whose `record` extracted no answer
        if trace.steps["thinking"][-1]:
            return None
        if trace.answer is trace.label is None:
            return final_answer(trace.answer_text, cut_off=trace.cut_off)
    return trace.answer


def clusters(answers: Sequence[str | None], same: Same | None = None) -> list[int]:
    """For each answer, the place of the first that is the same. None is the same as nothing."""
    firsts: dict[str, int] = {}
    places = []
    for i, answer in enumerate(answers):
        if answer is not None:
            alike = (x for x in firsts if x == answer or (same or same_answer)(x, answer))
            i = firsts.setdefault(next(alike, answer), i)
        places.append(i)
    return places


def agreement(answers: Sequence[str | None], problems: Indices, same: Same | None = None) -> Floats:
    """The share of its problem's other samples that give each one's answer; NaN if it is alone."""
    samples, shares = defaultdict(list), np.full(len(answers), np.nan)
    for i, problem in enumerate(problems.tolist()):
        samples[problem].append(i)
    for own in samples.values():
        if own[1:]:
            sizes = Counter(found := clusters([answers[i] for i in own], same))
            shares[own] = [(sizes[cluster] - 1) / (len(own) - 1) for cluster in found]
    if np.isnan(shares).all():
        raise NoAgreement(
            "agreement needs several samples of a problem, which share a prompt or a group, and "
            "every problem here has one; generate them with --samples"
        )
    if (paired := int(np.isfinite(shares).sum())) < min(FEWEST_ANSWERS, len(shares) / 2):
        raise NoAgreement(
            f"only {paired} of the {len(shares)} traces have another sample of their problem, "
            f"which is too few to learn agreement from; it needs {FEWEST_ANSWERS} at the least"
        )
    if np.nanmin(shares) == np.nanmax(shares) in (0, 1):
        raise NoAgreement(
            "every sample agrees with its fellows, so there is nothing to learn; sample at a "
            "higher temperature, or add harder problems"
            if np.nanmin(shares)
            else "no two samples of a problem have the same answer; for free text, pass same="
        )
    return shares
