"""The tracker: what any decoding loop feeds, and what every host adapts."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.trace.trace import Columns, Trace
from stepdiv.core.tracking import extra_stats
from stepdiv.core.tracking.assembly import RawTrace, assemble, last_step_joins, stat_columns
from stepdiv.core.tracking.call_checks import (
    PerRow,
    Prompts,
    Slots,
    as_flags,
    check_not_capturing,
    check_prompts,
    check_slots,
    host_slots,
)
from stepdiv.core.tracking.callbacks import CallbackThread, OnStep, SharedCallback
from stepdiv.core.tracking.classes import TokenClasses
from stepdiv.core.tracking.config import SFC_MEMORY_MB, EndIds, TrackerConfig
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.extra_divergences import ExtraDivergences
from stepdiv.core.tracking.extra_stats import ExtraStats
from stepdiv.core.tracking.live import LiveSteps
from stepdiv.core.tracking.log import Records
from stepdiv.core.tracking.rules import Steps, pattern_like_delimiters


class TrackerOptions(TypedDict, total=False):
    """The options of `Tracker` that the hosts pass on."""

    steps: Steps
    sfc: bool
    confidence_k: int
    temperature: float
    token_classes: TokenClasses
    exclude: Sequence[str] | None
    thinking: Sequence[str] | None
    extra_stats: ExtraStats | None
    extra_divergences: ExtraDivergences | None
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

    A loop that sees each token only after its logits are gone calls `observe` and `commit` instead.

    Args:
        tokenizer: The model's transformers tokenizer.
        steps: "line", "paragraph", "sentence", a number of tokens, or a list of delimiters.
            With "given", steps open only where `new_step` says.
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
        thinking: The markers around the model's thinking, such as ("[THINK]", "[/THINK]"). The
            common ones are found from the tokenizer and its chat template.
        extra_stats: Your own statistics by name, each a function from [B, V] logits to a [B]
            tensor. It gets the logits as they were given, up to `width`, and must not change them.
        extra_divergences: Your own measures for CSD and SFC by name, each a function from two
            [N, V] tensors of probabilities, which it must not change, to an [N] tensor.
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
        thinking: Sequence[str] | None = None,
        extra_stats: ExtraStats | None = None,
        extra_divergences: ExtraDivergences | None = None,
        width: int | None = None,
        sfc_memory_mb: float = SFC_MEMORY_MB,
        max_rows: int = 0,
        backend: str = "auto",
        on_step: OnStep | None = None,
    ) -> None:
        self._config = TrackerConfig(
            tokenizer,
            steps=steps,
            sfc=sfc,
            confidence_k=confidence_k,
            eos_token_id=eos_token_id,
            temperature=temperature,
            token_classes=token_classes,
            exclude=exclude,
            thinking=thinking,
            extra_stats=extra_stats,
            extra_divergences=extra_divergences,
            width=width,
            sfc_memory_mb=sfc_memory_mb,
            max_rows=max_rows,
            backend=backend,
        )
        own_thread = not isinstance(on_step, SharedCallback)
        self._callback = CallbackThread(on_step) if on_step is not None and own_thread else None
        self._send = on_step if self._callback is None else self._callback.send
        self._device: DeviceTracker | None = None
        self._remote: LiveSteps | None = None
        self._open: set[int] = set()
        self._observed: set[int] = set()
        """The slots whose logits wait for `commit`. −1 stands for any that a GPU's `rows` named."""
        self._committed = 0
        """The size of the last launch, if it committed the tokens that it was given."""
        self._checked: tuple[Any, ...] | None = None
        """The form of the last call's tensors, if it needed only a launch."""
        self._unmatched = pattern_like_delimiters(self._config.rule)

    @property
    def settings(self) -> dict[str, Any]:
        """What each trace gets a copy of. A host may add what it knows, such as "model"."""
        return self._config.settings

    @property
    def nbytes(self) -> int:
        """The device memory that the open sequences' logits and distributions take."""
        return 0 if self._device is None else self._device.nbytes

    def update(
        self,
        logits: Tensor,
        tokens: PerRow,
        rows: PerRow | None = None,
        include: PerRow | None = None,
        *,
        new_step: PerRow | None = None,
    ) -> None:
        """
        Add one token to each sequence. The tensors may be reused as soon as this returns.

        Args:
            logits: [B, V].
            tokens: The [B] ids that were drawn from them. A row with the id −100 is skipped.
            rows: The slot of each row's sequence, or −1 to skip the row. By default, 0 to B − 1.
            include: False for a token that the model did not choose. It stays in the text, but
                enters no mean and starts no step.
            new_step: True for a token that starts a step, whatever `steps` says.
        """
        if logits is None or tokens is None:
            raise TypeError("update needs both the logits and the tokens drawn from them, got None")
        if rows is include is new_step is None:
            self._advance_all(logits, tokens, late=False)
        else:
            self._advance(logits, tokens, rows, include, new_step, late=False)

    def observe(
        self, logits: Tensor, rows: PerRow | None = None, *, previous_tokens: PerRow | None = None
    ) -> None:
        """
        Hold a copy of each sequence's logits until `commit` gives its token. Logits that were
        still waiting for theirs are dropped.

        Args:
            logits: As for `update`, and so is `rows`.
            previous_tokens: The tokens of the logits that these rows observed before. They are
                committed first, in the same kernel launch. A row that has observed none ignores
                its token.
        """
        if logits is None:
            raise TypeError("observe needs the logits, got None")
        if rows is None:
            self._advance_all(logits, previous_tokens, late=True)
        else:
            self._advance(logits, previous_tokens, rows, None, None, late=True)

    def commit(
        self,
        tokens: PerRow,
        rows: PerRow | None = None,
        include: PerRow | None = None,
        *,
        new_step: PerRow | None = None,
    ) -> None:
        """Add the tokens drawn from the logits that were observed. The rest is as for `update`."""
        if tokens is None:
            raise TypeError("commit needs the tokens, got None")
        self._advance(None, tokens, rows, include, new_step, late=True)

    def committed(self, name: str) -> Tensor:
        """
        One statistic of the tokens that were just committed, as a [B] tensor on the device.

        It is NaN for a row that was skipped or has ended. Nothing is computed again or waited for.
        """
        if name not in self._config.stats:
            raise ValueError(f"name must be one of {self._config.stats}, got {name!r}")
        if self._device is None or not self._committed:
            raise RuntimeError("committed() must follow commit, or observe with previous_tokens")
        return self._device.log.column(name, self._committed)

    def finish(self, rows: Slots = None, *, prompts: Prompts = None) -> list[Trace]:
        """
        The traces of these slots, or of all that are in use, in order. The slots become free.

        This waits for the device. `prompts` has the ids of each one's prompt, without padding.
        """
        return self._assemble(self._drain(rows, prompts), prompts)

    def finish_packed(self, rows: Slots = None) -> list[list[bytes | None]]:
        """The part of `finish` that needs the device, for a host whose model is in a worker."""
        return [raw.packed() for raw in self._drain(rows, None)]

    def unpack(self, packed: Sequence[Any], *, prompts: Prompts = None) -> list[Trace]:
        """The rest of `finish`, on what a tracker with the same options has packed."""
        check_prompts(prompts, len(packed))
        return self._assemble([RawTrace.unpacked(each, self._config) for each in packed], prompts)

    def peek_packed(self, known: Mapping[int, int]) -> list[bytes]:
        """Open slots' records, after as many as are known of each. This waits for the device."""
        if self._device is None:
            return [b""] * len(known)
        self._settle(self._device, host_slots(known))
        return [self._device.log.peek(slot)[n:].tobytes() for slot, n in known.items()]

    def follow_packed(self, row: int, packed: bytes, *, last: bool = False) -> Columns:
        """Give `on_step` the steps in what another tracker peeked at, and return its statistics."""
        records = np.frombuffer(packed, self._config.record).copy()
        records["slot"] = row
        if self._send is not None:
            self._remote = self._remote or LiveSteps(self._config, self._send)
            words = records.view(np.int32).reshape(len(records), records.itemsize // 4)
            self._remote.follow(torch.from_numpy(words), row + 1)
            self._remote.end([row] * last)
            self._remote.forget([row] * last)
        return stat_columns(records, self._config)

    def discard(self, rows: Slots = None) -> None:
        """Free these slots, or all, and make no traces. This waits for the device."""
        wanted = None if rows is None else host_slots(rows)
        if self._device is not None:
            slots = self._settle(self._device, wanted)
            self._clear(self._device, slots)

    def reserve(self, logits: Tensor) -> None:
        """
        Take now the device memory that `max_rows` sequences may need, and compile the kernels.

        `logits` are like those to come, and are not recorded. The memory is kept until a `finish`
        of all rows. Past `sfc_memory_mb` there is then no warning, only `trace.sfc_missing`.
        """
        if self._device is not None:
            raise RuntimeError("reserve must come before the first update or observe")
        if self._config.sfc and not self._config.sfc_memory_mb < float("inf"):
            raise ValueError("sfc_memory_mb must be finite to be reserved")
        self.observe(self._usable(logits)[:1], [0], previous_tokens=[PADDING])
        self.commit([PADDING], [0])
        self.discard([0])
        assert self._device is not None
        self._device.reserve_steps()

    def _advance_all(self, logits: Tensor, tokens: Any, late: bool) -> None:
        """The usual call is like the one before it, and its checks would be most of its time."""
        form = None
        if type(logits) is type(tokens) is Tensor and not (
            logits.is_nested or logits.requires_grad
        ):
            shape = logits.shape
            form = (
                (shape, logits.dtype, logits.device, logits.layout),
                (tokens.shape, tokens.dtype, tokens.device, late),
            )
            if form == self._checked and (device := self._device) is not None:
                check_not_capturing()
                for token in tokens.tolist() if device.on_host else ():
                    if not 0 <= token < device.width and token != PADDING:
                        checks.check_token_ids(tokens, device.width)
                device.launch(shape[0], logits, tokens, late=late)
                return
        self._advance(logits, tokens, None, None, None, late)
        if form is not None and self._needs_only_a_launch(logits, tokens):
            self._checked = form

    def _advance(
        self,
        logits: Tensor | None,
        tokens: Any,
        rows: Any,
        include: PerRow | None,
        new_step: PerRow | None,
        late: bool,
    ) -> None:
        """With `late`, the tokens belong to the logits that were observed before."""
        check_not_capturing()
        device = self._device
        if logits is not None:
            logits = self._usable(logits)
            size, device = logits.shape[0], device or self._start(logits)
        elif device is not None:
            tokens = checks.as_tensor(tokens, "tokens", torch.int64)
            size = tokens.numel()
        else:
            raise RuntimeError("commit needs logits that were observed; call observe first")
        shape = (size,)
        slots: Sequence[int] | None = range(size)
        needed = size
        if rows is not None:
            rows = checks.one_per_row(rows, "rows", shape, torch.int64).contiguous()
            slots = host_slots(rows, skip=-1) if rows.is_cpu or device.on_host else None
            needed = size if slots is None else max(slots, default=0) + 1
        if tokens is not None:
            tokens = checks.one_per_row(tokens, "tokens", shape, torch.int64)
            tokens = tokens.cpu() if device.on_host and not tokens.is_cpu else tokens
            if slots is not None and len(slots) == size:
                checks.check_token_ids(tokens, device.width)
            elif rows.is_cpu and tokens.is_cpu:
                checks.check_token_ids(tokens.where(rows >= 0, 0), device.width)
            if logits is None and slots is not None:
                self._check_observed(slots, rows, tokens)
            tokens = checks.moved(tokens, device.device)
        flags = as_flags(include, new_step, shape, device.device)
        if not size:
            return
        functions = self._config.extra_stats
        extras = extra_stats.compute(functions, logits) if functions and logits is not None else ()
        if (needed := max(needed, self._config.max_rows)) > device.capacity:
            device.grow(needed)
        self._device, self._checked = device, None
        self._committed = size if late and tokens is not None else 0
        self._open.update(slots or ())
        if late and logits is not None:
            self._observed.update([-1] if slots is None else slots)
        elif self._observed:
            self._observed.difference_update(slots or ())
        rows = None if rows is None else checks.moved(rows, device.device)
        device.launch(size, logits, tokens, rows, flags, late, extras)

    def _needs_only_a_launch(self, logits: Tensor, tokens: Any) -> bool:
        """Whether the call that these just made had to convert or compute nothing."""
        return (
            self._config.width in (None, logits.shape[1])
            and not self._config.extra_stats
            and (tokens.dtype, tokens.device) == (torch.int64, logits.device)
            and len(logits) > 0
        )

    def _check_observed(self, slots: Sequence[int], rows: Tensor | None, tokens: Tensor) -> None:
        """The kernel ignores a token that has no logits, and the trace would silently lack it."""
        if -1 in self._observed or self._observed.issuperset(slots):
            return
        if tokens.is_cpu:
            by_row = zip(slots if rows is None else rows.tolist(), tokens.tolist(), strict=True)
            slots = [slot for slot, token in by_row if slot >= 0 and token != PADDING]
        if missing := sorted(set(slots) - self._observed):
            raise RuntimeError(
                f"slot {missing[0]} has no logits that wait for a token; call observe before each "
                "commit, or skip the row with the slot -1"
            )

    def _usable(self, logits: Tensor) -> Tensor:
        # A trace is numpy, so there is no gradient to lose.
        logits = logits.detach() if getattr(logits, "requires_grad", False) else logits
        checks.check_logits(logits)
        if logits.ndim != 2:
            raise ValueError(
                f"logits must have shape [B, V], got {list(logits.shape)}; "
                "of a model's [B, T, V] output, pass logits[:, -1]"
            )
        if (width := self._config.width) is not None:
            if width > logits.shape[1]:
                raise ValueError(f"width is {width}, but the logits have {logits.shape[1]}")
            logits = logits[:, :width]
        device = self._device
        if device and (logits.shape[1] != device.width or logits.device != device.device):
            raise ValueError(
                f"logits have width {logits.shape[1]} on {logits.device}, and the earlier ones had "
                f"width {device.width} on {device.device}; call finish() before changing either"
            )
        return logits

    def _start(self, logits: Tensor) -> DeviceTracker:
        self._config.settings["width"] = logits.shape[1]
        live = None if self._send is None else LiveSteps(self._config, self._send)
        return DeviceTracker(self._config, logits, live)

    def _settle(self, device: DeviceTracker, wanted: list[int] | None) -> list[int]:
        """Bring these slots' records to the host, and return those of the slots that exist."""
        check_not_capturing()
        self._checked, self._committed = None, 0
        slots = range(device.capacity) if wanted is None else wanted
        slots = [slot for slot in slots if slot < device.capacity]
        device.settle(slots)
        return slots

    def _clear(self, device: DeviceTracker, slots: list[int]) -> None:
        device.clear(slots)
        self._open.difference_update(slots)
        self._observed.difference_update(slots)

    def _drain(self, rows: Slots, prompts: Prompts) -> list[RawTrace]:
        wanted, device = None if rows is None else host_slots(rows), self._device
        if device is None:
            check_prompts(prompts, len(wanted or ()))
            return [RawTrace.empty(self._config) for _ in wanted or ()]
        settled = self._settle(device, wanted)
        check_slots(device)
        slots = sorted(self._open | device.log.slots()) if wanted is None else wanted
        check_prompts(prompts, len(slots))
        records = {slot: own for slot in slots if len(own := device.log.peek(slot))}
        for slot, own in records.items():
            self._check_records(device, slot, own)
        self._report_last_steps(device, slots)
        last_steps = [int(own["step"][-1]) for own in records.values()]
        joins = [last_step_joins(own, self._config) for own in records.values()]
        tables = device.divergences(list(records), last_steps, joins)
        raw = {
            slot: RawTrace(records[slot], *own) for slot, own in zip(records, tables, strict=True)
        }
        if wanted is None:
            self._device, self._open, self._observed = None, set(), set()
        else:
            self._clear(device, settled)
        return [raw.get(slot) or RawTrace.empty(self._config) for slot in slots]

    def _report_last_steps(self, device: DeviceTracker, slots: list[int]) -> None:
        device.end_live_steps(slots)
        if self._callback is not None:
            if (self._open | device.log.slots()).issubset(slots):
                self._callback.wait()
            self._callback.raise_error("finish() again gives them")

    def _check_records(self, device: DeviceTracker, slot: int, records: Records) -> None:
        """The checks that had to wait because the tensors were on a GPU."""
        try:
            ids = records["token"].astype(np.int64)
            if len(outside := ids[(ids < 0) | (ids >= device.width)]):
                checks.check_token_ids(torch.from_numpy(outside), device.width)
            if (np.diff(records["stamp"] // 2) == 0).any():
                raise ValueError("it was named twice in the rows of one update")
        except ValueError as error:
            self._clear(device, [slot])
            raise ValueError(
                f"row {slot}: {error}. That row was dropped: finish() again gives the rest"
            ) from None

    def _assemble(self, raw: list[RawTrace], prompts: Prompts) -> list[Trace]:
        pairs = zip(raw, [()] * len(raw) if prompts is None else prompts, strict=True)
        traces = [assemble(self._config, *pair) for pair in pairs]
        if self._unmatched and any(trace.n_tokens for trace in traces):
            unmatched = [d for d in self._unmatched if not any(d in t.text for t in traces)]
            self._unmatched = []
            if unmatched:
                warnings.warn(
                    f"The delimiter {unmatched[0]!r} looks like a regular expression, but those in "
                    "steps are literal text, and it matched none. To split by a pattern, pass "
                    "steps=re.compile(...) to stepdiv.score.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        return traces


def check_options(tokenizer: Any, **options: Any) -> None:
    """Raise now what a `Tracker` with these options would, for a host that makes its own later."""
    arguments = inspect.signature(Tracker).bind(tokenizer, **options)
    arguments.apply_defaults()
    del arguments.arguments["on_step"]
    TrackerConfig(**arguments.arguments)
