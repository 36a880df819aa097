"""Confidence tags: a model ends each step with a word from a small ordered vocabulary."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepdiv import Step, Trace
from stepdiv.estimators.estimator import Estimator, Floats, as_cases, as_model, by_case, prefixes
from stepdiv.estimators.models.case import Case, chat, joined, user
from stepdiv.estimators.models.language_model import Prompt, map_results
from stepdiv.estimators.models.local import LocalModel
from stepdiv.hosts.client import Missing

_USUAL = {"well-supported": 0.95, "likely": 0.75, "uncertain": 0.45, "guessing": 0.15}

_GAP = r"[ \t\xa0_\-‐‑–]"
_LABEL = rf"(?:confidence(?:{_GAP}(?:tag|level))?|tag)[*_]{{0,2}} ?[:=][ *_]{{0,4}}"
_LINE_END = r"(?=[\s.]*$)"
_WORDS = re.compile(r"[^\W_]")
_NUMBERING = re.compile(r"\W*(?:step ?\d+|\d+(?=[.)]))?\W*", re.IGNORECASE)


def _key(tag: str) -> str:
    return re.sub(_GAP, "", tag).casefold()


def _pattern(tags: Iterable[str]) -> re.Pattern[str]:
    names = (f"{_GAP}?".join(map(re.escape, re.split(f"{_GAP}+", tag))) for tag in tags)
    either = "|".join(sorted(names, key=len, reverse=True))
    tag = rf"""["'“*_]{{0,2}}({either})(?![^\W_])["'”*_]{{0,2}}"""
    inside = rf" ?(?:{_LABEL})?{tag}\.? ?"
    forms = (
        rf"<confidence>{inside}</confidence>",
        rf"\\?[\[<{{【]{{1,2}}{inside}(?:\\?[\]>}}】]{{1,2}}|$)",
        # These are also plain prose, so they count only beside the end of a sentence or a line.
        rf"(?:^|(?<=[.!?:] ))\({inside}\)",
        rf"\({inside}\){_LINE_END}",
        rf"\(?\b{_LABEL}{tag}(?:\)|(?=\s*(?:[.,;]|$)))",
        rf"(?:^|(?<=[.!?]) |(?<= )[-–—] ){tag}{_LINE_END}",
    )
    return re.compile(rf"[*`]{{0,2}}(?:{'|'.join(forms)})[*`]{{0,2}}\.?", re.IGNORECASE)


@dataclass(frozen=True)
class TaggedStep:
    text: str
    """Without the tag."""
    tag: str | None
    """As the vocabulary spells it. None if the step has no tag, or several that differ."""


class Tags:
    """
    A vocabulary of confidence tags, with its prompt and its parser.

    Args:
        vocabulary: From the surest tag to the least, each with the probability that it stands for.
    """

    def __init__(self, vocabulary: Mapping[str, float] = _USUAL) -> None:
        if not isinstance(vocabulary, Mapping):
            raise TypeError(f"vocabulary must give each tag a probability, as in {_USUAL}")
        self.vocabulary = dict(vocabulary)
        self._spelling = {_key(tag): tag for tag in vocabulary}
        values = list(vocabulary.values())
        if len(self._spelling) < max(len(values), 2) or not all(map(_WORDS.search, vocabulary)):
            raise ValueError(f"vocabulary must have two or more different words, got {vocabulary}")
        if not (values[0] <= 1 and values[-1] >= 0 and (np.diff(values) < 0).all()):
            raise ValueError(f"the tags' probabilities must fall, from 1 to 0; got {values}")
        self._pattern = _pattern(vocabulary)

    @property
    def prompt(self) -> str:
        """The instruction to put after a question."""
        listed = ", ".join(f"[{tag}]" for tag in self.vocabulary)
        return (
            "Work step by step, one step on each line. End every line with one tag that says how "
            f"sure you are of it. From most to least sure, the tags are: {listed}."
        )

    def _tag(self, match: re.Match[str]) -> str | None:
        return self._spelling.get(_key(next(filter(None, match.groups()))))

    def is_tag(self, line: str) -> bool:
        """Whether the line holds a tag and no other word."""
        rest, count = self._pattern.subn("", line.strip())
        return count > 0 and not _WORDS.search(rest)

    def parse(self, text: str) -> list[TaggedStep]:
        """
        A step ends at a tag or a line break. A tag on its own line is the last step's.

        A tag may have any letter case, spaces for hyphens, any brackets, Markdown, or a label such
        as "Confidence:", and may come before its step. Prose such as "it is likely that" is no
        tag, and a step with two different tags has none.
        """
        steps: list[tuple[str, set[str | None]]] = []
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if len(lines) > 1 and self.is_tag(lines[0]):  # then such lines lead their steps
            pairs = zip(lines, ["", *lines], strict=False)
            lines = [f"{up} {x}" if self.is_tag(up) else x for x, up in pairs if not self.is_tag(x)]
        for line in lines:
            matches = list(self._pattern.finditer(line))
            ends = [0, *(at for match in matches for at in match.span()), len(line)]
            pieces = [line[a:b].strip() for a, b in zip(ends[::2], ends[1::2], strict=True)]
            tags = [{self._tag(match)} for match in matches]
            if tags and _NUMBERING.fullmatch(pieces[0]) and _WORDS.search(pieces[1]):
                pieces[:2] = [f"{pieces[0]} {pieces[1]}".strip()]  # the tags lead their steps
            for piece, own in zip(pieces, [*tags, set()], strict=False):
                if _WORDS.search(piece):
                    steps.append((piece, own))
                elif steps:
                    steps[-1][1].update(own)
        return [TaggedStep(piece, own.pop() if len(own) == 1 else None) for piece, own in steps]

    def distribution(self, model: LocalModel, cases: Iterable[Case | Trace]) -> list[Floats]:
        """For each case, [steps, tags]: how likely the model is to end each step with each tag."""
        listed, size = as_cases(cases), len(self.vocabulary)
        found = self._shares(model, prefixes(listed))
        rows = [[np.nan] * size if isinstance(x, Missing) else x for x in found]
        return by_case(np.reshape(rows, (-1, size)), listed)

    def _shares(self, model: LocalModel, cases: list[Case]) -> list[Any]:
        prompts = []
        for case in cases:
            bare = self._pattern.sub("", case.steps[-1].strip())
            *messages, _ = chat(case)
            if not any(self.prompt in message["content"] for message in messages):
                messages[-1] = user(f"{messages[-1]['content']}\n\n{self.prompt}")
            prefill = joined([] if case.questions else case.steps[:-1]) + bare.strip()
            prompts.append(Prompt(messages, " [", case.images, prefill))
        return as_model(model, LocalModel).choose(prompts, list(self.vocabulary))

    def on_low(
        self, action: Callable[[Step, str], object], at: str | None = None
    ) -> Callable[[Step], object]:
        """
        An `on_step` callback that calls `action(step, tag)` for a step tagged `at` or lower. By
        default that is the lower half of the vocabulary. The action may return `stepdiv.STOP`.
        """
        order = list(self.vocabulary)
        if at is not None and at not in order:
            raise ValueError(f"at must be one of {order}, got {at!r}")
        low = order[(len(order) + 1) // 2 if at is None else order.index(at) :]

        def on_step(step: Step) -> object:
            lines = map(str.strip, step.text.splitlines())
            found = {self._tag(match) for line in lines for match in self._pattern.finditer(line)}
            tags = [tag for tag in low if tag in found]
            return action(step, tags[-1]) if tags else None

        return on_step


class TagConfidence(Estimator):
    """
    The probability that a step's tag stands for. The whole has its last step's.

    Args:
        model: With one, the tags' probabilities are weighed by the logits after the step, so the
            step needs no tag. Without one, the tag that is written counts.
        tags: By default the usual four.
    """

    def __init__(self, model: LocalModel | None = None, tags: Tags | None = None) -> None:
        self.model = None if model is None else as_model(model, LocalModel)
        self.tags = tags or Tags()
        self.name = "written_tags" if model is None else "tag_logits"

    def estimate(self, cases: list[Case], whole: bool) -> Sequence[float | Missing]:
        if self.model is None:
            return [self._written(case) for case in cases]
        values = list(self.tags.vocabulary.values())
        found = self.tags._shares(self.model, cases)
        return map_results(lambda shares: float(np.dot(shares, values)), found)

    def _written(self, case: Case) -> float | Missing:
        # A last step that is only a tag speaks of the step before it.
        own = self.tags.parse(case.steps[-1]) or self.tags.parse(joined(case.steps[-2:]))
        values = [self.tags.vocabulary[step.tag] for step in own if step.tag]
        return min(values) if values else Missing("the step has no tag")
