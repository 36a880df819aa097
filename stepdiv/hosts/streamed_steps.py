"""
Finds a choice's steps while its stream arrives, in time that is linear in its length.

How a reply's tokens lie along its text is decided by `reply_text`, which reads all of it. After
that, tokens that simply spell the next of the text are added one by one, and the whole is read
again only when one does not, as around a marker or a garbled character.
"""

import codecs
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from stepdiv.core.answers.markers import find_thinking
from stepdiv.core.tracking.callbacks import Step, steps_of
from stepdiv.core.tracking.rules import unfinished
from stepdiv.core.tracking.text_steps import StepStarts
from stepdiv.hosts.alignment import UNKNOWN
from stepdiv.hosts.completions import Reading, measured
from stepdiv.hosts.reply_choice import Choice, as_bytes
from stepdiv.hosts.reply_text import reply_text
from stepdiv.hosts.spelling import SPECIAL, Spelling

# All the readings of the whole may take this many times its tokens, and so many more.
_READINGS, _FREE_TOKENS = 16, 20_000
_LONGEST_MARKER = 100


class PlacedTokens:
    """
    The first rows of a choice's trace, as far as its tokens and its text agree on them.

    Attributes:
        spelling, sources: As in `ReplyText`.
        division: The row that ends the thinking, where no marker does.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.spelling, self.sources = Spelling([], [], []), list[int]()
        self.division: int | None = None
        self._next: int | None = None
        """The token to place next, or None if that takes a reading of the whole."""
        self._text, self._bytes = "", b""
        """The text that has no token yet, and the start of a character that has no text yet."""
        self._parts: list[str] = []
        self._parts_seen = self._thoughts_seen = self._tokens_read = 0
        self._has_text = self._has_content = False
        self._last_visible = 0

    @property
    def settled(self) -> int:
        """How many rows no `division` can yet fall in. It would be in the thinking's last word."""
        thinks = self._has_text and not self._has_content
        return self._last_visible if thinks else len(self.sources)

    def update(self, choice: Choice) -> bool:
        """Take in what the choice has gained. Returns whether the earlier rows were made anew."""
        self._add_text(choice)
        self._place_tokens(choice)
        size = len(choice.tokens)
        if self._next is not None or self._tokens_read > _READINGS * size + _FREE_TOKENS:
            return False
        self._tokens_read += size
        if not self._read_whole(choice):
            return False
        self._place_tokens(choice)
        return True

    def _add_text(self, choice: Choice) -> None:
        if choice.parts is not self._parts:  # SGLang sends all of it again
            self._parts, self._parts_seen, self._next = choice.parts, 0, None
        thought = "".join(choice.thoughts[self._thoughts_seen :])
        content = "".join(choice.parts[self._parts_seen :])
        self._parts_seen, self._thoughts_seen = len(choice.parts), len(choice.thoughts)
        has_text = self._has_text or bool(thought or content)
        has_content = self._has_content or bool(content.strip())
        if (has_text, has_content) != (self._has_text, self._has_content):
            self._has_text, self._has_content, self._next = has_text, has_content, None
        if self._next is not None:
            self._text += thought + content

    def _place_tokens(self, choice: Choice) -> None:
        at = 0
        while self._next is not None and self._next < len(choice.tokens):
            data = as_bytes(choice.tokens[self._next])
            text, used = codecs.utf_8_decode(self._bytes + data, "replace", False)
            follows = self._text[at : at + len(text)] if self._has_text else text
            if SPECIAL.fullmatch(text) or text in choice.special or not text.startswith(follows):
                self._next = None
            elif follows != text:  # a server holds back what may be the start of a stop string
                break
            else:
                row = data.decode(errors="surrogateescape"), text, text
                for column, value in zip(self.spelling, row, strict=True):
                    column.append(value)
                if text.strip():
                    self._last_visible = len(self.sources)
                self.sources.append(self._next)
                self._next, self._bytes = self._next + 1, (self._bytes + data)[used:]
                at += len(text)
        self._text = self._text[at:]

    def _read_whole(self, choice: Choice) -> bool:
        """The last token that it places may be cut short by the text, so it is placed again."""
        if not choice.tokens:
            return False
        try:
            reply = reply_text(choice, self._reading.prompt, self._reading.forms)
        except ValueError:  # which the rest of the reply may yet clear up
            return False
        texts, sources = reply.spelling.texts, reply.sources
        placed = (i for i in reversed(range(len(texts))) if texts[i] and sources[i] != UNKNOWN)
        if (last := next(placed, None)) is None:
            return False
        self.spelling = Spelling(*(column[:last] for column in reply.spelling))
        self.sources, self._next = sources[:last], sources[last]
        self._text, self._bytes, self.division = "".join(texts[last:]), b"", None
        self._last_visible = next((i for i in reversed(range(last)) if texts[i].strip()), 0)
        for start, end, _ in reply.thinking.markers:
            if start == end:
                ends = np.cumsum([*map(len, reply.spelling.spelled)])
                self.division = int(ends.searchsorted(end))
        return True


def _contents(steps: list[Step]) -> list[tuple[int, int, str, float]]:
    """Two readings may put other tokens under one text, which their log-probabilities show."""
    return [(x.start, x.length, x.text, np.nan_to_num(x.logprob, nan=1.0)) for x in steps]


class StreamedSteps:
    """Gives each step of one choice once, when no later token can join it."""

    def __init__(self, reading: Reading, row: int) -> None:
        self._reading, self._row = reading, row
        self._markers = tuple(marker for form in reading.forms for marker in form if marker)
        self._tokens = PlacedTokens(reading)
        self._starts = StepStarts(reading.rule)
        self._given: list[Step] = []
        self._follows = True
        self._saw_end = self._ended = False

    @property
    def _end(self) -> int:
        """The first token after the steps that were given."""
        return self._given[-1].start + self._given[-1].length if self._given else 0

    def news(self, choice: Choice) -> list[Step]:
        """Call this after each chunk. What cannot be known yet is left for `rest`."""
        if self._follows and not (choice.has_ended or choice.calls):
            if self._tokens.update(choice):
                self._starts = StepStarts(self._reading.rule, self._end)
                texts = self._tokens.spelling.texts[: self._end]
                self._follows = "".join(texts) == "".join(step.text for step in self._given)
            try:
                ends = self._new_ends() if self._follows else []
                return self._steps(choice, ends) if ends else []
            except ValueError:
                self._follows = False
        elif choice.has_ended and not self._saw_end:
            self._saw_end = True
            with suppress(ValueError):  # a later chunk may say how long an echoed prompt is
                return self.rest(choice)
        return []

    def rest(self, choice: Choice) -> list[Step]:
        """The steps that are left when the choice gets no more. It raises if that has no trace."""
        if self._ended:
            return []
        # An exact trace comes too late for the first steps, and all must have the same fields.
        trace = self._reading.trace(replace(choice, exact=None) if choice.tokens else choice)
        steps, self._ended = list(steps_of(trace, self._row)), True
        if _contents(self._given) != _contents(steps[:-1][: len(self._given)]):
            warnings.warn(
                f"the end of choice {self._row} changed how its tokens lie along its text, so the "
                "steps that on_step was given differ from those of its trace",
                RuntimeWarning,
                stacklevel=2,
            )
            return [step for step in steps if step.start + step.length > self._end or step.last]
        return steps[len(self._given) :]

    def _new_ends(self) -> list[int]:
        """Where the steps end that have become final. Part of a marker waits for the rest."""
        pieces, _, spelled = self._tokens.spelling
        first, size = self._starts.size, self._tokens.settled
        tail = "".join(spelled[max(first, size - _LONGEST_MARKER) : size])[-_LONGEST_MARKER:]
        if first >= size or unfinished(tail, self._markers):
            return []
        spelled, division = spelled[first:size], self._tokens.division
        markers = find_thinking("".join(spelled), self._reading.forms).markers
        if division is not None and 0 <= division - first < len(spelled):
            end = [*accumulate(map(len, spelled))][division - first]
            markers = [(end, end, "closing")]
        self._starts.add(pieces[first:size], spelled, markers)
        return self._starts.take_sure()

    def _steps(self, choice: Choice, ends: list[int]) -> list[Step]:
        """They are measured as a trace of their own, after the step before them."""
        starts = [*(step.start for step in self._given[-1:]), self._end, *ends]
        rows = slice(starts[0], starts[-1])
        sources = np.array(self._tokens.sources[rows])
        known = sources[sources != UNKNOWN]
        part = choice.part(first := int(known.min()), int(known.max()) + 1)
        if choice.tops.names and not part.tops.names:
            raise ValueError("these steps would lack columns that the trace has")
        trace = measured(
            part,
            np.where(sources == UNKNOWN, UNKNOWN, sources - first).tolist(),
            Spelling(*(column[rows] for column in self._tokens.spelling)),
            np.repeat(np.arange(len(starts) - 1), np.diff(starts)),
            self._reading.classes,
        )
        steps: list[Any] = list(steps_of(trace, self._row))[-len(ends) :]
        for at, step in enumerate(steps):
            steps[at] = replace(step, index=len(self._given), start=self._end, last=False)
            self._given.append(steps[at])
        return steps
