"""Finds the token that completes a stop string, for a host that goes on decoding past it."""

from collections.abc import Iterable

from stepdiv.core.tracking.rules import bytewise
from stepdiv.core.tracking.vocabulary import Vocabulary


class StopStrings:
    """Reads one sequence. It builds no table, so a new list of strings delays nobody."""

    def __init__(
        self, vocabulary: Vocabulary, strings: Iterable[str], skip_special_tokens: bool
    ) -> None:
        self._spell = vocabulary.piece if skip_special_tokens else vocabulary.spelled
        self._patterns = [bytewise(string) for string in strings]
        self._longest = max(map(len, self._patterns))
        self._recent = ""

    def completed_by(self, token: int) -> bool:
        """Whether a stop string ends inside this token, which is the sequence's next."""
        old = len(self._recent)
        text = self._recent + bytewise(self._spell(token))
        self._recent = text[-self._longest :]
        return any(text.find(x, max(0, old + 1 - len(x))) >= 0 for x in self._patterns)
