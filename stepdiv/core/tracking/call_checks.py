"""Checks the calls that a tracker gets: their logits, rows, flags and prompts, and their timing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.ops.layout import CHOSEN, OPENS_STEP, PADDING
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.log import Records

PerRow = Tensor | Sequence[int] | np.ndarray
Slots = Iterable[int] | int | None
Prompts = Sequence[Sequence[int] | np.ndarray] | None

_MOST_ROWS = 65_536


def check_not_capturing() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a Tracker cannot be used while a CUDA graph is being captured: it keeps its counts on "
            "the host, so a replay would lose its tokens. Capture the model alone, and call the "
            "tracker after each replay"
        )


def usable_logits(logits: Tensor, width: int | None, device: DeviceTracker | None) -> Tensor:
    # A trace is numpy, so there is no gradient to lose.
    logits = logits.detach() if getattr(logits, "requires_grad", False) else logits
    checks.check_logits(logits)
    if logits.ndim != 2:
        raise ValueError(
            f"logits must have shape [B, V], got {list(logits.shape)}; "
            "of a model's [B, T, V] output, pass logits[:, -1]"
        )
    if width is not None:
        if width > logits.shape[1]:
            raise ValueError(f"width is {width}, but the logits have {logits.shape[1]}")
        logits = logits[:, :width]
    if device and (logits.shape[1] != device.width or logits.device != device.device):
        raise ValueError(
            f"logits have width {logits.shape[1]} on {logits.device}, and the earlier ones had "
            f"width {device.width} on {device.device}; call finish() before changing either"
        )
    return logits


def check_observed(
    observed: set[int], slots: Sequence[int], rows: Tensor | None, tokens: Tensor
) -> None:
    """The kernel ignores a token that has no logits, and the trace would silently lack it."""
    if -1 in observed or observed.issuperset(slots):
        return
    if tokens.is_cpu:
        by_row = zip(slots if rows is None else rows.tolist(), tokens.tolist(), strict=True)
        slots = [slot for slot, token in by_row if slot >= 0 and token != PADDING]
    if missing := sorted(set(slots) - observed):
        raise RuntimeError(
            f"slot {missing[0]} has no logits that wait for a token; call observe before each "
            "commit, or skip the row with the slot -1"
        )


def as_flags(
    include: PerRow | None, new_step: PerRow | None, shape: tuple[int], device: torch.device
) -> Tensor | None:
    """As `Batch.flags`: bool unless a step may be opened."""
    chosen = None
    if include is not None:
        chosen = checks.one_per_row(include, "include", shape, torch.bool).contiguous()
        chosen = checks.moved(chosen, device)
    if new_step is None:
        return chosen
    opens = checks.moved(checks.one_per_row(new_step, "new_step", shape, torch.bool), device)
    return (
        opens.to(torch.uint8) * OPENS_STEP + (CHOSEN if chosen is None else chosen)
    ).contiguous()


def check_prompts(prompts: Prompts, traces: int) -> None:
    if prompts is not None and len(prompts) != traces:
        raise ValueError(f"there are {len(prompts)} prompts for {traces} traces")


def check_slots(device: DeviceTracker) -> None:
    """The check of `rows` that had to wait because they were on a GPU."""
    if strays := [slot for slot in device.log.slots() if not 0 <= slot < device.capacity]:
        for slot in strays:
            device.log.forget(slot)
        raise ValueError(
            f"rows held {min(strays)}, and the slots are 0 to {device.capacity - 1}, or -1 to "
            "skip; raise max_rows. Those tokens were dropped: finish() again gives the rest"
        )


def check_records(records: Records, width: int) -> None:
    """The checks of a sequence that had to wait because its tensors were on a GPU."""
    ids = records["token"].astype(np.int64)
    if len(outside := ids[(ids < 0) | (ids >= width)]):
        checks.check_token_ids(torch.from_numpy(outside), width)
    if (np.diff(records["stamp"] // 2) == 0).any():
        raise ValueError("it was named twice in the rows of one update")


def host_slots(rows: Any, skip: int | None = None) -> list[int]:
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
