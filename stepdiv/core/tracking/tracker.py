"""The tracker: what any decoding loop feeds, and what every host adapts."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import checks, dispatch
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.assembly import RawTrace, assemble, last_step_joins
from stepdiv.core.tracking.callbacks import CallbackThread, OnStep, Step
from stepdiv.core.tracking.classes import TokenClasses
from stepdiv.core.tracking.config import EndIds, TrackerConfig
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.distributions import StepDistributions
from stepdiv.core.tracking.live import LiveSteps
from stepdiv.core.tracking.log import RECORD, Records
from stepdiv.core.tracking.rules import Steps

PerRow = Tensor | Sequence[int] | np.ndarray

_MOST_ROWS = 65_536


class TrackerOptions(TypedDict, total=False):
    """The options of `Tracker` that the hosts pass on."""

    steps: Steps
    sfc: bool
    confidence_k: int
    temperature: float
    token_classes: TokenClasses
    exclude: Sequence[str] | None
    width: int | None
    sfc_memory_mb: float
    backend: str


class Tracker:
    """
    Turns the logits and tokens of a decoding loop into traces, on the logits' device.

        tracker = Tracker(tokenizer)
        for _ in range(max_new_tokens):
            ...
            tracker.update(logits, tokens)
        traces = tracker.finish()

    Args:
        tokenizer: The model's transformers tokenizer.
        steps: "line", "paragraph", "sentence", a number of tokens, or a list of delimiters.
        sfc: Whether to compare each step with the last, which keeps 4·V bytes a step.
        confidence_k: The k of `top_k_confidence`, or 0 to leave it out.
        eos_token_id: The id or ids after which a row is ignored. None takes the tokenizer's,
            and [] means that none ends a row.
        temperature: What the logits are divided by. It need not be the sampling temperature.
        token_classes: Built-in classes by name, such as ["numbers"], or a dict from your names to
            regular expressions or to a weight for each token id. Each adds columns such as
            `steps["numbers/entropy"]` and `csd["numbers/js"]`.
        exclude: An opening and a closing marker, such as ("<result>", "</result>"). The tokens
            after the first, up to the end of the second, count as not chosen by the model.
        width: Use only this many of the logits, such as `len(tokenizer)` for a padded head.
        sfc_memory_mb: The most to hold for SFC. Past it, the longest sequences lose theirs.
        max_rows: How many slots to reserve. It is needed only if `rows` is on a GPU, where it
            cannot be read, and names slots beyond the size of the batch.
        backend: As for `token_stats`.
        on_step: Called with each finished `Step`, in order, on another thread. The `finish` that
            leaves no sequence open waits for it. Its exception is raised by a `finish`, which
            then keeps the traces for the next.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        steps: Steps = "line",
        sfc: bool = True,
        confidence_k: int = 0,
        eos_token_id: EndIds = None,
        temperature: float = 1.0,
        token_classes: TokenClasses = (),
        exclude: Sequence[str] | None = None,
        width: int | None = None,
        sfc_memory_mb: float = 2000,
        max_rows: int = 0,
        backend: str = "auto",
        on_step: OnStep | None = None,
    ) -> None:
        dispatch.check_backend_name(backend)
        if not sfc_memory_mb >= 0:
            raise ValueError(f"sfc_memory_mb must be at least 0, got {sfc_memory_mb}")
        self._width = None if width is None else checks.whole_number(width, "width", least=1)
        self._max_rows = checks.whole_number(max_rows, "max_rows")
        self._sfc, self._sfc_memory_mb, self._backend = bool(sfc), sfc_memory_mb, backend
        self._config = TrackerConfig(
            tokenizer, steps, token_classes, exclude, eos_token_id, temperature, confidence_k
        )
        self._engine: DeviceTracker | None = None
        self._open: set[int] = set()
        self._given: dict[int, Container[int]] = {}
        """By slot, the positions at which a host opened steps."""
        self._callback = None if on_step is None else CallbackThread(on_step)
        self._send: Callable[[Step], None] | None = self._callback.send if self._callback else None
        """Where finished steps go. A host whose callback outlives the tracker sets its own."""

    def update(
        self,
        logits: Tensor,
        tokens: PerRow,
        rows: PerRow | None = None,
        include: PerRow | None = None,
    ) -> None:
        """
        Add one token to each sequence. The tensors may be reused as soon as this returns.

        Args:
            logits: [B, V].
            tokens: The [B] ids that were drawn from them. A row with the id −100 is skipped.
            rows: The slot of each row's sequence, or −1 to skip the row. By default, 0 to B − 1.
            include: False for a token that the model did not choose. It stays in the text, but
                enters no mean and starts no step.
        """
        if logits is None or tokens is None:
            raise TypeError("update needs both the logits and the tokens drawn from them, got None")
        self._advance(logits, tokens, rows, include, late=False)

    def finish(self, rows: Iterable[int] | int | None = None) -> list[Trace]:
        """
        The traces of these slots, or of all that are in use, in order. The slots become free.

        This is the one call that waits for the device.
        """
        return [assemble(self._config, numbers, self._sfc) for numbers in self._drain(rows)]

    def _drain(self, rows: Iterable[int] | int | None) -> list[RawTrace]:
        """The part of `finish` that needs the device."""
        wanted = None if rows is None else _host_slots(rows)
        engine = self._engine
        if engine is None:
            return [self._numbers(-1, np.zeros(0, RECORD)) for _ in wanted or ()]
        in_range = range(engine.capacity)
        engine.settle(
            [slot for slot in (in_range if wanted is None else wanted) if slot in in_range]
        )
        if strays := [slot for slot in engine.log.slots() if slot not in in_range]:
            for slot in strays:
                engine.log.forget(slot)
            raise ValueError(
                f"rows held {min(strays)}, and the slots are 0 to {engine.capacity - 1}, or -1 to "
                "skip; raise max_rows. Those tokens were dropped: finish() again gives the rest"
            )
        slots = sorted(self._open | engine.log.slots()) if wanted is None else wanted
        records = [engine.log.peek(slot) for slot in slots]
        for slot, each in zip(slots, records, strict=True):
            self._check_records(engine, slot, each)
        self._report_last_steps(engine, slots)
        numbers = [self._numbers(slot, each) for slot, each in zip(slots, records, strict=True)]
        self._open.difference_update(slots)
        if wanted is None:
            self._engine = None
        else:
            engine.clear([slot for slot in slots if slot in in_range])
        return numbers

    def _discard(self, slots: list[int]) -> None:
        assert self._engine is not None
        self._engine.settle(slots)
        self._engine.clear(slots)
        self._open.difference_update(slots)

    def _reserve(self, row: Tensor) -> None:
        """Take now the memory that `max_rows` sequences may need, of logits like this [1, V]."""
        self._advance(row, None, late=True)
        self._discard([0])
        assert self._engine is not None
        self._engine.reserve_steps()

    def _advance(
        self,
        logits: Tensor | None,
        tokens: PerRow | None,
        rows: PerRow | None = None,
        include: PerRow | None = None,
        *,
        late: bool,
        flags: Tensor | None = None,
    ) -> None:
        """
        With `late`, the tokens belong to the logits of the call before, as hosts show them.
        `flags` takes the place of `include` for a host that also says where steps open.
        """
        if logits is not None:
            logits = self._usable(logits)
        engine = self._engine
        if logits is not None and engine is None:
            engine = self._start(logits)
        assert engine is not None
        size = logits.shape[0] if logits is not None else len(tokens)  # type: ignore[arg-type]
        shape, device = (size,), engine.device
        slots: Sequence[int] = range(size)
        needed = size
        if rows is not None:
            rows = checks.one_per_row(rows, "rows", shape, torch.int64).contiguous()
            slots = []
            if rows.is_cpu or engine.on_host:
                slots = _host_slots(rows, skip=-1)
                needed = max(slots, default=0) + 1
        if tokens is not None:
            tokens = checks.one_per_row(tokens, "tokens", shape, torch.int64)
            tokens = tokens.cpu() if not tokens.is_cpu and engine.on_host else tokens
            if rows is None or len(slots) == size:
                checks.check_token_ids(tokens, engine.width)
            elif rows.is_cpu and tokens.is_cpu:
                checks.check_token_ids(tokens.where(rows >= 0, 0), engine.width)
            tokens = checks.moved(tokens, device)
        if include is not None:
            flags = checks.one_per_row(include, "include", shape, torch.bool).contiguous()
            flags = checks.moved(flags, device)
        if size:
            engine.reserve(max(needed, self._max_rows))
            self._engine = engine
            self._open.update(slots)
            rows = None if rows is None else checks.moved(rows, device)
            engine.launch(size, logits, tokens, rows, flags, late)

    def _usable(self, logits: Tensor) -> Tensor:
        # A trace is numpy, so there is no gradient to lose.
        logits = logits.detach() if getattr(logits, "requires_grad", False) else logits
        checks.check_logits(logits)
        if logits.ndim != 2:
            raise ValueError(
                f"logits must have shape [B, V], got {list(logits.shape)}; "
                "of a model's [B, T, V] output, pass logits[:, -1]"
            )
        if self._width is not None:
            if self._width > logits.shape[1]:
                raise ValueError(f"width is {self._width}, but the logits have {logits.shape[1]}")
            logits = logits[:, : self._width]
        engine = self._engine
        if engine and (logits.shape[1] != engine.width or logits.device != engine.device):
            raise ValueError(
                f"logits have width {logits.shape[1]} on {logits.device}, and the earlier ones had "
                f"width {engine.width} on {engine.device}; call finish() before changing either"
            )
        return logits

    def _start(self, logits: Tensor) -> DeviceTracker:
        width = logits.shape[1]
        backend = dispatch.choose(self._backend, logits, min(self._config.k, width))
        self._config.settings["width"] = width
        distributions = StepDistributions(backend, self._sfc, self._sfc_memory_mb)
        live = None if self._send is None else LiveSteps(self._config, self._send)
        return DeviceTracker(self._config, backend, width, logits.device, distributions, live)

    def _report_last_steps(self, engine: DeviceTracker, slots: list[int]) -> None:
        if engine.live is not None:
            engine.live.end(slots)
        if self._callback is not None:
            if (self._open | engine.log.slots()).issubset(slots):
                self._callback.wait()
            self._callback.raise_error("finish() again gives them")

    def _check_records(self, engine: DeviceTracker, slot: int, records: Records) -> None:
        """The checks that had to wait because the tensors were on a GPU."""
        try:
            checks.check_token_ids(
                torch.from_numpy(records["token"].astype(np.int64)), engine.width
            )
            if (np.diff(records["stamp"] // 2) == 0).any():
                raise ValueError("it was named twice in the rows of one update")
        except ValueError as error:
            engine.clear([slot])
            self._open.discard(slot)
            raise ValueError(
                f"row {slot}: {error}. That row was dropped: finish() again gives the rest"
            ) from None

    def _numbers(self, slot: int, records: Records) -> RawTrace:
        if self._engine is None or len(records) == 0:
            none = np.zeros((len(MEASURES), 0, self._config.sums), np.float32)
            return RawTrace(records, none, none)
        joins = last_step_joins(records, self._config.vocabulary, self._given.pop(slot, ()))
        csd, sfc = self._engine.divergences(slot, joins)
        return RawTrace(records, csd.cpu().numpy(), None if sfc is None else sfc.cpu().numpy())


def _host_slots(rows: Any, skip: int | None = None) -> list[int]:
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    slots = [row for row in (rows if isinstance(rows, Iterable) else [rows]) if row != skip]
    for slot in slots:
        if (
            isinstance(slot, bool)
            or not isinstance(slot, int | np.integer)
            or not 0 <= slot < _MOST_ROWS
        ):
            raise ValueError(
                f"rows must be slots from 0 to {_MOST_ROWS - 1}, or in update -1 to skip a row; "
                f"got {slot!r}"
            )
    if len(set(slots)) != len(slots):
        twice = next(slot for slot in slots if slots.count(slot) > 1)
        raise ValueError(f"rows names slot {twice} twice; a sequence takes one token at a time")
    return slots
