"""
Follows vLLM's requests through its batches, inside its worker.

vLLM gives a request a slot, takes it away on preemption, and never says that a request has ended.
So a traced request carries a key, and keeps one row of the tracker until that key is collected.
"""

import functools
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.tracking.config import SFC_MEMORY_MB
from stepdiv.core.tracking.pool import upload
from stepdiv.core.tracking.stops import START, STOPPED, StopStrings
from stepdiv.core.tracking.tracker import Tracker

KEY = "stepdiv"
"""Names a request's key in `extra_args`, and the options in the engine's `additional_config`."""

_USUAL_BATCH = 256
_STEPS_A_ROW = 64


@dataclass
class _Request:
    row: int
    stops: StopStrings | None
    min_tokens: int
    seen: int = 0
    """How many of its tokens' logits have been observed. The last still waits for its token."""


def default_rows(max_num_seqs: int) -> int:
    """A quarter more than a batch, so that requests which have ended are collected in groups."""
    return min(max_num_seqs, _USUAL_BATCH) * 5 // 4


def default_sfc_memory_mb(rows: int, width: int, options: dict[str, Any]) -> float:
    sums = 1 + len(options.get("token_classes") or ())
    return min(SFC_MEMORY_MB, max(50, math.ceil(rows * _STEPS_A_ROW * sums * 4 * width / 1e6)))


class Requests:
    def __init__(self, tokenizer: Any, options: dict[str, Any], states: Any) -> None:
        """`states` is vLLM's `LogitsProcRequestState`. All device memory is reserved here."""
        options = {"max_rows": default_rows(states.max_num_reqs), **options, "eos_token_id": []}
        self.rows = checks.whole_number(options["max_rows"], "max_rows", least=1)
        self.width = options["width"] = options.get("width") or states.vocab_size
        usual = default_sfc_memory_mb(self.rows, self.width, options)
        self.sfc_memory_mb = options.setdefault("sfc_memory_mb", usual)
        self._states, self._device = states, states.device
        self._tracker = Tracker(tokenizer, **options)
        self._tracker.reserve(torch.zeros(1, states.vocab_size, device=self._device))
        compile_stops = functools.partial(StopStrings, tokenizer, states.vocab_size, self._device)
        self._stops = functools.lru_cache(16)(compile_stops)
        with torch.inference_mode(False):
            self._stop_states = torch.zeros(self.rows, dtype=torch.int32, device=self._device)
        self._free = list(range(self.rows))
        self._by_key: dict[str, _Request] = {}
        self._key_in_slot: dict[int, str] = {}
        self._refused = deque[str](maxlen=4 * self.rows)
        """Keys that were given up, or found no row. Following one later would miss its start."""

    def add(self, slot: int, params: Any) -> bool:
        """Whether this request, which is new or back from preemption, is traced."""
        self._key_in_slot.pop(slot, None)
        key = (params.extra_args or {}).get(KEY)
        if not isinstance(key, str) or key in self._refused:
            return False
        if key not in self._by_key:
            if not self._free:
                self._refused.append(key)
                return False
            strings = tuple(params.stop or ())
            stops = self._stops(strings, params.skip_special_tokens) if strings else None
            self._by_key[key] = _Request(self._free.pop(), stops, params.min_tokens)
        self._key_in_slot[slot] = key
        return True

    def observe(self, logits: Tensor, ctx: Any) -> None:
        """Which rows count is worked out from vLLM's arrays on the host, so nothing waits."""
        slots = ctx.idx_mapping_np
        lengths = ctx.seq_lens_upper_bound_np[: len(slots)]
        sampled = (lengths >= self._states.prefill_len.np[slots]).tolist()
        indices = (lengths - self._states.prompt_len.np[slots]).tolist()
        rows, committing = [-1] * len(slots), {}
        for at, (slot, index) in enumerate(zip(slots.tolist(), indices, strict=True)):
            request = self._by_key.get(self._key_in_slot.get(slot, ""))
            # An index comes twice if vLLM dropped a token that was in flight at a preemption.
            if request and sampled[at] and request.seen - 1 <= index <= request.seen:
                if index == request.seen > 0:
                    committing[at] = request
                rows[at], request.seen = request.row, index + 1
        if max(rows, default=-1) >= 0:
            tokens, on_device = self._drawn(ctx.input_ids, rows, committing, observing=True)
            self._tracker.observe(logits, on_device, previous_tokens=tokens)

    def collect(self, ended: list[tuple[str, int, int]]) -> list[list[bytes | None]] | None:
        """
        Given each request's key, length and last token, its packed numbers. Its row becomes free.

        None on a worker that does not sample. The length of one that was aborted is −1.
        """
        if not all(key in self._by_key for key, _, _ in ended):
            return None
        requests = [self._by_key[key] for key, _, _ in ended]
        # The last token has been shown only if vLLM ran once more after it.
        unshown = {at: each for at, each in enumerate(requests) if each.seen == ended[at][1]}
        rows = [each.row for each in requests]
        last_tokens = self._upload([last for _, _, last in ended])
        self._tracker.commit(*self._drawn(last_tokens, rows, unshown, observing=False))
        packed = self._tracker.finish_packed(rows)
        self._release([key for key, _, _ in ended])
        return packed

    def peek(self, known: list[tuple[str, int]]) -> list[bytes]:
        """Given each request's key and how many of its records were fetched, those after them."""
        open_ = {key: (self._by_key[key].row, n) for key, n in known if key in self._by_key}
        found = dict(zip(open_, self._tracker.peek_packed(dict(open_.values())), strict=True))
        return [found.get(key, b"") for key, _ in known]

    def discard(self, keys: list[str]) -> None:
        """Forget requests that were aborted, which the worker may not have seen yet."""
        self._refused += keys
        keys = [key for key in keys if key in self._by_key]
        self._tracker.discard([self._by_key[key].row for key in keys])
        self._release(keys)

    def clear(self) -> None:
        """Forget the requests of a run that was interrupted."""
        self.discard(list(self._by_key))

    @property
    def in_use(self) -> int:
        return len(self._by_key)

    def _release(self, keys: list[str]) -> None:
        rows = [self._by_key.pop(key).row for key in keys]
        self._stop_states.index_fill_(0, self._upload(rows), START)
        self._free += rows

    def _upload(self, values: Any) -> Tensor:
        return upload(values, self._device)

    def _drawn(
        self, tokens: Tensor, rows: list[int], committing: dict[int, _Request], observing: bool
    ) -> tuple[Tensor, Tensor]:
        """
        The tokens to commit, with padding for the others, and the rows, both on the device.

        `committing` has the places in the batch whose token answers a row's waiting logits.
        """
        on_device, commits = self._upload([rows, [at in committing for at in range(len(rows))]])
        tokens = tokens.long().masked_fill(commits == 0, PADDING)
        groups = defaultdict(list)
        for at, request in committing.items():
            if request.stops is not None:
                armed = request.seen - observing > request.min_tokens
                groups[request.stops].append((at, request.row, armed))
        # vLLM looks for stop strings in another process, and decodes on until it is told of one.
        for stops, group in groups.items():
            places, own, armed_rows = self._upload(group).T
            before, drawn = self._stop_states[own], tokens[places]
            self._stop_states[own] = stops.after(before, drawn, armed_rows)
            tokens[places] = drawn.masked_fill(before == STOPPED, PADDING)
        return tokens, on_device
