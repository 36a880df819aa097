"""What the estimators need of a model, wherever it runs."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from stepdiv.core.ops import whole_number
from stepdiv.estimators.models.cache import ReplyCache, digest
from stepdiv.estimators.models.case import Message, user
from stepdiv.hosts.client import Missing

_CUT_OFF = b"cut off"  # after a reply's key, it is the key of a row that marks the reply so


class CutOff(str):
    """A reply that reached its limit of tokens."""


def map_results(function: Callable[[Any], Any], results: Iterable[Any]) -> list[Any]:
    return [each if isinstance(each, Missing) else function(each) for each in results]


def why_missing(results: Iterable[Any]) -> tuple[Counter[str], str]:
    """How many are `Missing` for each reason, and the same in words."""
    reasons = Counter(each.reason for each in results if isinstance(each, Missing))
    return reasons, "; ".join(f"{n} because {reason}" for reason, n in reasons.most_common())


class Prompt(NamedTuple):
    messages: Sequence[Message]
    cue: str = ""
    """Words that open the reply, to bring a small model to the point. An endpoint gets none."""
    images: Sequence[Any] = ()
    prefill: str = ""
    """The part of the reply that is already written."""
    sample: int = 0
    """Tells apart the samples of one prompt."""


Results = Iterable[dict[int, Any]]
"""As they are finished: some prompts' results, by the prompts' places."""


def _as_prompts(prompts: Sequence[Any]) -> list[Prompt]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list; for one, pass [prompt]")
    return [
        each
        if isinstance(each, Prompt)
        else Prompt([user(each)] if isinstance(each, str) else each)
        for each in prompts
    ]


class LanguageModel:
    def __init__(self, name: str, identity: Any, cache: str | os.PathLike[str] | None) -> None:
        self.name, self._identity = name, identity
        self._cache = None if cache is None else ReplyCache(cache)
        self.on_progress: Callable[..., None] = lambda completed, total: None

    def choose(self, prompts: Sequence[Any], choices: Sequence[str]) -> list[Any]:
        """
        For each prompt, a question or chat messages: the probability of each choice being the
        reply's first words, given that one of them is; or `Missing`.

        A local model counts a choice of any number of tokens, with and without a leading space,
        and does not credit it with a longer choice that it begins. An endpoint reads the 20
        likeliest first tokens after the thinking, where the choices must hold half the probability.
        """
        listed = [] if isinstance(choices, str) else [choice.strip() for choice in choices]
        if len(listed) < 2 or not all(listed) or len(set(listed)) < len(listed):
            raise ValueError(f"choices must be two or more different words, got {choices!r}")
        return self._cached("_choose", self._choose, _as_prompts(prompts), listed)

    def write(
        self, prompts: Sequence[Any], max_new_tokens: int = 256, temperature: float = 0.0
    ) -> list[Any]:
        """For each prompt its reply, or `Missing`."""
        if not temperature >= 0:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        length = whole_number(max_new_tokens, "max_new_tokens", least=1)
        return self._cached("_write", self._write, _as_prompts(prompts), length, float(temperature))

    def _choose(self, prompts: list[Prompt], choices: list[str]) -> Results:
        raise NotImplementedError

    def _write(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> Results:
        raise NotImplementedError

    def _cached(
        self, kind: str, work: Callable[..., Results], requests: Sequence[Any], *options: Any
    ) -> list[Any]:
        """
        Each distinct request is made once. A failed one is not kept, so it is tried again.

        Users' caches hold these keys, so no `kind` and no field of a request may change.
        """
        keys = [digest(self._identity, kind, each, options) for each in requests]
        distinct = dict(zip(keys, requests, strict=True))
        known = {key: self._recall(key) for key in distinct}
        wanted = [key for key in distinct if known[key] is None]
        done = 0
        for some in work([distinct[key] for key in wanted], *options) if wanted else ():
            found = {wanted[i]: result for i, result in some.items()}
            known |= found
            self._keep(found)
            self.on_progress(completed=(done := done + len(found)), total=len(wanted))
        return [known[key] for key in keys]

    def _keep(self, results: dict[bytes, Any]) -> None:
        if self._cache:
            marks = {key + _CUT_OFF: True for key, x in results.items() if isinstance(x, CutOff)}
            self._cache.put(
                {k: x for k, x in results.items() if not isinstance(x, Missing)} | marks
            )

    def _recall(self, key: bytes) -> Any:
        if not self._cache:
            return None
        result = self._cache.get(key)
        return CutOff(result) if self._cache.get(key + _CUT_OFF) else result
