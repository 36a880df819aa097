"""Shows a tracker's open sequences to another, so that `on_step` can run outside a worker."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from stepdiv.core.tracking.assembly import final_steps
from stepdiv.core.tracking.config import TrackerConfig
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.live import LiveSteps
from stepdiv.core.tracking.log import Records

Packed = list[bytes | None]
"""A sequence's records and its CSD, and after a `finish_packed` its SFC."""


def _first_pair(known_step: int) -> int:
    """The entries of CSD before this one went with the peek that showed a token of that step."""
    return max(0, known_step - 2)


def peek_with_csd(
    device: DeviceTracker, config: TrackerConfig, known: Mapping[int, int]
) -> list[list[bytes]]:
    """Of settled slots, the records after those that are known, and the CSD that they need."""
    records = {slot: device.log.peek(slot) for slot in known}
    device.compare_final({x: final_steps(own, config) for x, own in records.items() if len(own)})
    packed = []
    for slot, size in known.items():
        first = _first_pair(records[slot]["step"][size - 1]) if size else 0
        csd = device.csd_so_far(slot)[first * config.pair_bytes :]
        packed.append([records[slot][size:].tobytes(), bytes(csd)])
    return packed


class RemoteSequences:
    """The receiving side."""

    def __init__(self, config: TrackerConfig, live: LiveSteps | None) -> None:
        self._config, self._live = config, live
        self._known: dict[int, tuple[int, int]] = {}
        """For each row, how many records have come, and the step of the newest."""
        self._csd: dict[int, bytearray] = defaultdict(bytearray)

    def follow(self, row: int, packed: bytes | Packed, last: bool) -> Records:
        """Report the steps that this completes, and return the records that are new."""
        data, csd = packed[:2] if isinstance(packed, list | tuple) else (packed, None)
        size, step = self._known.get(row, (0, 0))
        is_whole = csd is not None and len(packed) > 2
        records = np.frombuffer(data or b"", self._config.record)[size if is_whole else 0 :].copy()
        records["slot"] = row
        if len(records):
            self._known[row] = size + len(records), int(records["step"][-1])
        if csd is not None:
            self._csd[row][0 if is_whole else _first_pair(step) * self._config.pair_bytes :] = csd
        if self._live is not None:
            self._live.read(records, row + 1)
            self._live.end([row] if last else [])
            self._live.take_progress()  # which the worker has worked out for itself
            self._live.deliver(self._csd.get)
            self._live.forget([row] if last else [])
        if last:
            self._known.pop(row, None)
            self._csd.pop(row, None)
        return records
