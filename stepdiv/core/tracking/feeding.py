"""The half of a tracker that runs for each token: it checks a call, and launches the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.tracking import extra_stats
from stepdiv.core.tracking.call_checks import (
    PerRow,
    as_flags,
    check_not_capturing,
    check_observed,
    host_slots,
    usable_logits,
)
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.live import LiveSteps


class Feed:
    """`Tracker` adds the half that makes traces."""

    def __init__(self, config: TrackerConfig, live: LiveSteps | None) -> None:
        self._config, self._live = config, live
        self._device: DeviceTracker | None = None
        self._open: set[int] = set()
        self._observed: set[int] = set()
        """The slots whose logits wait for `commit`. −1 stands for any that a GPU's `rows` named."""
        self._committed = 0
        """The size of the last launch, if it committed the tokens that it was given."""
        self._checked: tuple[Any, ...] | None = None
        """The form of the last call's tensors, if it needed only a launch."""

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
        """
        Add the tokens drawn from the logits that were observed. The rest is as for `update`.

        A slot with no logits raises, unless `rows` has been on a GPU, where its token is ignored.
        """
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
            logits = usable_logits(logits, self._config.width, device)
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
                check_observed(self._observed, slots, rows, tokens)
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

    def _start(self, logits: Tensor) -> DeviceTracker:
        self._config.settings["width"] = logits.shape[1]
        return DeviceTracker(self._config, logits, self._live)
