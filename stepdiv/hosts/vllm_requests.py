"""
Follows vLLM's requests through its batches, inside its worker.

vLLM gives a request a slot, takes it away on preemption, and never says that a request has ended.
So a traced request carries a key, and keeps one row of the tracker until that key is collected.

Not all that is sampled is returned. Drafts are rejected, a request may end in the middle of those
that were accepted, the scheduler runs some batches ahead of what it has read, and a preemption may
drop those. A tracker cannot take a token back, so the logits of a request's newest batches are held
here. The oldest goes to the tracker when its place is needed. By then the scheduler has read that
batch and let the request go on, so its tokens count, and they have reached the host.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdiv.core.ops import checks
from stepdiv.core.tracking.config import SFC_MEMORY_MB
from stepdiv.core.tracking.copies import Copies
from stepdiv.core.tracking.host_tokens import HostTokenTracker
from stepdiv.core.tracking.pool import upload
from stepdiv.core.tracking.stops import StopStrings
from stepdiv.core.tracking.vocabulary import vocabulary_of

KEY = "stepdiv"
"""Names a request's key in `extra_args`, and the options in the engine's `additional_config`."""

_USUAL_BATCH = 256
_STEPS_A_ROW = 64


class _Drawn:
    """The tokens of one batch, on their way to the host."""

    def __init__(self, output: Any) -> None:
        both = torch.cat([output.num_sampled[:, None], output.sampled_token_ids], 1)
        self._copy = Copies[None]()
        self._copy.start(both, None)
        self._rows: list[list[int]] = []

    def of(self, at: int) -> list[int]:
        """The tokens of the request at this place in the batch: none in the middle of a prompt."""
        for values, _ in self._copy.arrived(wait=True):
            self._rows = values.tolist()
        count, *tokens = self._rows[at]
        return tokens[:count]


class _Held(NamedTuple):
    """A request's part of one batch."""

    drawn: _Drawn
    at: int
    place: int
    """Of the first of its logits."""
    limit: float = math.inf
    """The length past which vLLM has dropped its tokens."""


@dataclass
class _Request:
    row: int
    stops: StopStrings | None
    min_tokens: int
    held: deque[_Held] = field(default_factory=deque)
    batches: int = 0
    length: int = 0
    """How many of its tokens the tracker has."""
    stopped: bool = False
    """vLLM looks for stop strings in another process, and decodes on until it is told of one."""

    def keep(self, length: int) -> None:
        """Of the tokens that are held, count only those within this length."""
        self.held = deque(held._replace(limit=min(held.limit, length)) for held in self.held)

    def take_oldest(self) -> list[tuple[int, int, int]]:
        """The place of the logits, the token and the row, for each token that counts."""
        held, taken = self.held.popleft(), []
        for place, token in enumerate(held.drawn.of(held.at), held.place):
            if self.stopped or self.length >= held.limit:
                break
            taken.append((place, token, self.row))
            self.length += 1
            if self.stops and self.stops.completed_by(token):
                self.stopped = self.length > self.min_tokens
        return taken


def default_rows(max_num_seqs: int) -> int:
    """A quarter more than a batch, so that requests which have ended are collected in groups."""
    return min(max_num_seqs, _USUAL_BATCH) * 5 // 4


def default_sfc_memory_mb(rows: int, width: int, options: dict[str, Any]) -> float:
    sums = 1 + len(options.get("token_classes") or ())
    return min(SFC_MEMORY_MB, max(50, math.ceil(rows * _STEPS_A_ROW * sums * 4 * width / 1e6)))


class Requests:
    def __init__(self, tokenizer: Any, config: Any, states: Any) -> None:
        """From vLLM's configuration and `LogitsProcRequestState`. It reserves all device memory."""
        options = {"max_rows": default_rows(states.max_num_reqs), **config.additional_config[KEY]}
        self.rows = checks.whole_number(options["max_rows"], "max_rows", least=1)
        self.width = options["width"] = options.get("width") or states.vocab_size
        usual = default_sfc_memory_mb(self.rows, self.width, options)
        self.sfc_memory_mb = options.setdefault("sfc_memory_mb", usual)
        self._states, self._device = states, states.device
        self._in_flight = config.max_concurrent_batches
        self._most_tokens = 1 + config.num_speculative_tokens
        self._spare = self.rows * self._in_flight * self._most_tokens
        """The first of the places that take the logits of untraced requests."""
        dtype = config.model_config.head_dtype
        with torch.inference_mode(False):
            self._logits, self._gathered = (
                torch.empty((size, self.width), dtype=dtype, device=self._device)
                for size in (self._spare + self._most_tokens, self.rows)
            )
        self._tracker = HostTokenTracker(tokenizer, **options)
        self._tracker.reserve(self._logits.new_zeros((1, states.vocab_size)))
        self._vocabulary = vocabulary_of(tokenizer)
        self._free = list(range(self.rows))
        self._by_key: dict[str, _Request] = {}
        self._key_in_slot: dict[int, str] = {}
        self._refused = deque[str](maxlen=4 * self.rows)
        """Keys that were collected, given up, or found no row. vLLM may yet bring them back."""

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
            stops = None
            if params.stop:
                stops = StopStrings(self._vocabulary, params.stop, params.skip_special_tokens)
            self._by_key[key] = _Request(self._free.pop(), stops, params.min_tokens)
        states = self._states
        self._by_key[key].keep(int(states.prefill_len.np[slot] - states.prompt_len.np[slot]))
        self._key_in_slot[slot] = key
        return True

    def sample(self, logits: Tensor, batch: Any, draw: Callable[[], Any]) -> Any:
        """Hold the logits of vLLM's `InputBatch`, and return the `SamplerOutput` of `draw`."""
        slots = batch.idx_mapping_np.tolist()
        requests = (self._by_key.get(self._key_in_slot.get(slot, "")) for slot in slots)
        traced = {at: request for at, request in enumerate(requests) if request}
        if not traced:
            return draw()
        if logits.shape[1] < self.width:  # a fused head drew without them; the engine must go on
            self.discard([self._key_in_slot[slots[at]] for at in traced])
            return draw()
        self._commit(each for each in traced.values() if len(each.held) == self._in_flight)
        first_places = [self._spare] * self._states.max_num_reqs
        for at, request in traced.items():
            turn = request.row * self._in_flight + request.batches % self._in_flight
            first_places[slots[at]] = turn * self._most_tokens
            request.batches += 1
        # How many rows each request has may be known only on the device.
        places = upload(first_places, self._device)[batch.expanded_idx_mapping]
        self._hold(logits[:, : self.width], places + batch.expanded_local_pos)
        drawn = _Drawn(output := draw())
        for at, request in traced.items():
            request.held.append(_Held(drawn, at, first_places[slots[at]]))
        return output

    def collect(self, ended: list[tuple[str, int]]) -> list[tuple[Any, bool]] | None:
        """
        Given each request's key and length, its packed numbers, and whether a stop string ended it.

        Its row becomes free. A length of 0 takes only what the tracker already has. The result is
        None if one of the requests was never seen.
        """
        if not all(key in self._by_key for key, _ in ended):
            return None
        requests = [self._by_key[key] for key, _ in ended]
        for request, (_, length) in zip(requests, ended, strict=True):
            request.keep(length)
        for _ in range(self._in_flight):
            self._commit(request for request in requests if request.held)
        packed = self._tracker.finish_packed([request.row for request in requests])
        self._release([key for key, _ in ended])
        return [(own, request.stopped) for own, request in zip(packed, requests, strict=True)]

    def peek(self, known: list[tuple[str, int]], csd: bool) -> list[Any]:
        """As `Tracker.peek_packed`, given each request's key and how many records were fetched."""
        open_ = {key: (self._by_key[key].row, n) for key, n in known if key in self._by_key}
        packed = self._tracker.peek_packed(dict(open_.values()), csd=csd)
        found = dict(zip(open_, packed, strict=True))
        return [found.get(key, [b"", b""] if csd else b"") for key, _ in known]

    def discard(self, keys: list[str]) -> None:
        """Forget requests that were aborted, which the worker may not have seen yet."""
        if rows := [self._by_key[key].row for key in keys if key in self._by_key]:
            self._tracker.discard(rows)
        self._release(keys)

    def clear(self) -> None:
        """Forget the requests of a run that was interrupted."""
        self.discard(list(self._by_key))

    @property
    def in_use(self) -> int:
        return len(self._by_key)

    def _release(self, keys: list[str]) -> None:
        self._refused += keys
        self._free += [self._by_key.pop(key).row for key in keys if key in self._by_key]

    def _hold(self, logits: Tensor, places: Tensor) -> None:
        if logits.dtype != self._logits.dtype:  # a model may widen what its head gives
            with torch.inference_mode(False):
                self._logits, self._gathered = self._logits.float(), self._gathered.float()
            logits = logits.float()
        self._logits.index_copy_(0, places, logits)

    def _commit(self, requests: Iterable[_Request]) -> None:
        """Give the tracker the oldest batch of each: all their first tokens, then their second."""
        taken = [request.take_oldest() for request in requests]
        for i in range(max(map(len, taken), default=0)):
            places, tokens, rows = map(list, zip(*(x[i] for x in taken if i < len(x)), strict=True))
            logits = self._gathered[: len(places)]
            torch.index_select(self._logits, 0, upload(places, self._device), out=logits)
            self._tracker.add(logits, tokens, rows)
