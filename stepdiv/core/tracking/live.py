"""Follows the tokens' records as they reach the host, and reports each step once it is final."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from stepdiv.core.ops.layout import RECORD_WORDS
from stepdiv.core.tracking.assembly import included_of, stat_columns, step_means
from stepdiv.core.tracking.callbacks import Send, make_step
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.log import Records
from stepdiv.core.tracking.rules import starts_character
from stepdiv.core.tracking.thinking import says_something
from stepdiv.core.tracking.vocabulary import text_of, token_texts


class End(NamedTuple):
    """How a slot's sequence ends."""

    last_step: int
    joins: bool
    """Whether that step ends the one before."""


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    records: list[Any] = field(default_factory=list)
    """Those of the tokens that no reported step holds."""
    starts: list[int] = field(default_factory=lambda: [0])
    """The first token of each step."""
    stands: bool = False
    """Whether the newest step has a letter, or was given. Else it may yet join the step before."""
    said: str = ""
    """Its included tokens' text, until it stands."""
    reported: int = 0
    ended: bool = False
    stop_at: int | None = None
    """The first step for which the callback, on its own thread, returned STOP."""
    heard_stop: int | None = None
    """The same, once the host has been told."""

    def ask_to_stop(self, index: int) -> None:
        if self.stop_at is None:
            self.stop_at = index


class LiveSteps:
    """
    A final step waits here until its divergences from the step before have reached the host.

    So whoever gives it records then has the steps of `take_progress` compared, and calls `deliver`.
    """

    def __init__(self, config: TrackerConfig, send: Send) -> None:
        self._config, self._send = config, send
        self._sequences: dict[int, _Sequence] = {}
        self._waiting: dict[int, deque[Any]] = {}
        self._final: dict[int, int] = {}
        self._ends: dict[int, End] = {}
        self._host_listens = False

    def read(self, records: Records, slots: int) -> None:
        for record in records.tolist():
            if 0 <= record[0] < slots:
                self._add(record)

    def end(self, slots: Iterable[int]) -> None:
        """These sequences get no more records."""
        for slot in slots:
            if slot in self._sequences:
                self._end(slot, self._sequences[slot])

    def take_progress(self) -> tuple[dict[int, int], dict[int, End]]:
        """What is new by slot: how many steps of an open sequence are final, and the ends."""
        progress, self._final, self._ends = (self._final, self._ends), {}, {}
        return progress

    def deliver(self, csd_of: Callable[[int], bytearray | None]) -> None:
        """Send the steps that a slot's CSD so far reaches. Where that is None, they have none."""
        for slot, steps in list(self._waiting.items()):
            while steps and (csd := self._csd(csd_of(slot), steps[0].index)) is not None:
                step = replace(steps.popleft(), csd=csd)
                self._send(step, functools.partial(self._sequences[slot].ask_to_stop, step.index))
            if not steps:
                del self._waiting[slot]

    def stopped(self) -> dict[int, int]:
        """As `Tracker.stopped`."""
        self._host_listens, stops = True, {}
        for slot, sequence in self._sequences.items():
            if sequence.stop_at is not None and not sequence.ended:
                stops[slot] = sequence.heard_stop = sequence.stop_at
        return stops

    def heard_stops(self, slots: Iterable[int]) -> dict[int, int]:
        """By their place among these slots, the stops of which the host has been told."""
        sequences = enumerate(map(self._sequences.get, slots))
        return {at: x.heard_stop for at, x in sequences if x and x.heard_stop is not None}

    def ignored_a_stop(self) -> bool:
        """Whether a stop was asked of a host that never looks for one. This says so only once."""
        asked = any(sequence.stop_at is not None for sequence in self._sequences.values())
        ignored, self._host_listens = asked and not self._host_listens, asked or self._host_listens
        return ignored

    def forget(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._sequences.pop(slot, None)
            self._waiting.pop(slot, None)

    def _csd(self, table: bytearray | None, index: int) -> dict[str, float] | None:
        names, size = self._config.divergence_names, self._config.pair_bytes
        if table is None:
            return {}
        if index == 0:
            return dict.fromkeys(names, math.nan)
        if len(table) < index * size:
            return None
        values = np.frombuffer(table[(index - 1) * size : index * size], np.float32)
        return dict(zip(names, values.tolist(), strict=True))

    def _add(self, record: Any) -> None:
        slot, token, step, stamp = record[:4]
        sequence = self._sequences.get(slot) or self._sequences.setdefault(slot, _Sequence())
        if sequence.ended:
            return
        if step == len(sequence.starts):
            sequence.starts.append(len(sequence.ids))
            sequence.stands, sequence.said = bool(record[RECORD_WORDS]), ""  # its new_step
        sequence.ids.append(token)
        sequence.records.append(record)
        if stamp % 2 and not sequence.stands:
            sequence.said += self._config.vocabulary.piece(token)
            sequence.stands = says_something(sequence.said, self._config.thinking.forms, True)
        final = len(sequence.starts) - (1 if sequence.stands else 2)
        if stamp % 2 and token in self._config.end_ids:
            self._end(slot, sequence)
        elif final > sequence.reported and self._spells_whole_characters(sequence):
            self._report(slot, sequence, sequence.starts[sequence.reported + 1 : final + 1])
            self._final[slot] = final

    def _end(self, slot: int, sequence: _Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            ends = sequence.starts[sequence.reported + 1 :]
            stands = sequence.stands or says_something(sequence.said, self._config.thinking.forms)
            self._report(slot, sequence, [*(ends if stands else ends[:-1]), len(sequence.ids)])
            self._ends[slot] = End(len(sequence.starts) - 1, bool(ends) and not stands)

    def _context(self, sequence: _Sequence) -> int:
        """Where decoding must begin for the unreported tokens to read as they do in the whole."""
        earlier = reversed(range(sequence.starts[sequence.reported]))
        piece = self._config.vocabulary.piece
        return next((i for i in earlier if starts_character(piece(sequence.ids[i]))), 0)

    def _spells_whole_characters(self, sequence: _Sequence) -> bool:
        """Half a character can make a decoder garble the bytes before it, a newline among them."""
        ids = sequence.ids[self._context(sequence) :]
        return not text_of(self._config.tokenizer, self._config.vocabulary, ids).endswith("\ufffd")

    def _report(self, slot: int, sequence: _Sequence, ends: list[int]) -> None:
        config, context = self._config, self._context(sequence)
        texts = token_texts(config.tokenizer, config.vocabulary, sequence.ids[context:])
        for end in ends:
            start = sequence.starts[sequence.reported]
            records = np.array(sequence.records[: end - start], config.record)
            del sequence.records[: end - start]
            weights, one_step = included_of(records), np.zeros(len(records), np.int64)
            columns = stat_columns(records, config)
            means: dict[str, Any] = {
                name: step_means(values, weights, one_step).item()
                for name, values in columns.items()
            }
            step = make_step(
                means,
                config.extra_stats,
                row=slot,
                index=sequence.reported,
                last=end == len(sequence.ids),
                text="".join(texts[start - context : end - context]),
                start=start,
                length=end - start,
            )
            sequence.reported += 1
            self._waiting.setdefault(slot, deque()).append(step)
