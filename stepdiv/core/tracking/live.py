"""Follows the tokens' records as they reach the host, and reports each step once it is final."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops.layout import RECORD_WORDS
from stepdiv.core.tracking.assembly import included_of, stat_columns, step_means
from stepdiv.core.tracking.callbacks import OnStep, make_step
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.rules import starts_character
from stepdiv.core.tracking.thinking import says_something
from stepdiv.core.tracking.vocabulary import text_of, token_texts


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


class LiveSteps:
    def __init__(self, config: TrackerConfig, send: OnStep) -> None:
        self._config, self._send = config, send
        self._copies: deque[tuple[Tensor, torch.Event | None, int]] = deque()
        self._sequences: dict[int, _Sequence] = {}

    def follow(self, records: Tensor, slots: int) -> None:
        """Start copying a launch's records, and read the copies that have arrived."""
        copy, arrived = records.to("cpu", non_blocking=True), None
        if not records.is_cpu:
            arrived = torch.accelerator.current_stream(records.device).record_event()
        self._copies.append((copy, arrived, slots))
        while self._copies and ((event := self._copies[0][1]) is None or event.query()):
            self._read_oldest()

    def end(self, slots: Iterable[int]) -> None:
        """Report what is left of these sequences. This waits for the device."""
        self._catch_up()
        for slot in slots:
            if slot in self._sequences:
                self._end(slot, self._sequences[slot])

    def forget(self, slots: Iterable[int]) -> None:
        self._catch_up()
        for slot in slots:
            self._sequences.pop(slot, None)

    def _catch_up(self) -> None:
        while self._copies:
            self._read_oldest()

    def _read_oldest(self) -> None:
        copy, arrived, slots = self._copies.popleft()
        if arrived is not None:
            arrived.synchronize()
        for record in copy.numpy().view(self._config.record)[:, 0].tolist():
            if 0 <= record[0] < slots:
                self._add(record)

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
            sequence.stands = says_something(sequence.said, self._config.thinking.forms)
        final = len(sequence.starts) - (1 if sequence.stands else 2)
        if stamp % 2 and token in self._config.end_ids:
            self._end(slot, sequence)
        elif final > sequence.reported and self._spells_whole_characters(sequence):
            self._report(slot, sequence, sequence.starts[sequence.reported + 1 : final + 1])

    def _end(self, slot: int, sequence: _Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            ends = sequence.starts[sequence.reported + 1 :]
            ends = ends if sequence.stands else ends[:-1]
            self._report(slot, sequence, [*ends, len(sequence.ids)])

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
            self._send(step)
