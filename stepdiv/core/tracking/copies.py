"""Copies from a device to the host that are read once they have arrived, and never waited for."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Note = TypeVar("Note")


class Copies(Generic[Note]):
    """Each carries a note for whoever reads it."""

    def __init__(self) -> None:
        self._under_way: deque[tuple[Tensor, torch.Event | None, Note]] = deque()

    def start(self, values: Tensor, note: Note) -> None:
        copy, event = values.to("cpu", non_blocking=True), None
        if not values.is_cpu:
            event = torch.accelerator.current_stream(values.device).record_event()
        self._under_way.append((copy, event, note))

    def arrived(self, wait: bool = False) -> Iterator[tuple[NDArray[Any], Note]]:
        """In the order in which they began. With `wait`, all of them."""
        while self._under_way:
            copy, event, note = self._under_way[0]
            if event is not None:
                if not (wait or event.query()):
                    return
                event.synchronize()
            self._under_way.popleft()
            yield copy.numpy(), note
