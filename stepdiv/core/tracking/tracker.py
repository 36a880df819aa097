"""The tracker: what any decoding loop feeds, and what every host adapts."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from torch import Tensor

from stepdiv.core.ops.layout import PADDING
from stepdiv.core.trace.trace import Columns, Trace
from stepdiv.core.tracking.assembly import RawTrace, assemble, last_step_joins, stat_columns
from stepdiv.core.tracking.call_checks import (
    Prompts,
    Slots,
    check_not_capturing,
    check_prompts,
    check_records,
    check_slots,
    host_slots,
    usable_logits,
)
from stepdiv.core.tracking.callbacks import (
    CallbackThread,
    OnStep,
    SharedCallback,
    end_as_stopped,
    refuse_stop,
)
from stepdiv.core.tracking.classes import TokenClasses
from stepdiv.core.tracking.config import SFC_MEMORY_MB, EndIds, TrackerConfig
from stepdiv.core.tracking.device import DeviceTracker
from stepdiv.core.tracking.extra_divergences import ExtraDivergences
from stepdiv.core.tracking.extra_stats import ExtraStats
from stepdiv.core.tracking.feeding import Feed
from stepdiv.core.tracking.live import End, LiveSteps
from stepdiv.core.tracking.log import Records
from stepdiv.core.tracking.remote import Packed, RemoteSequences, peek_with_csd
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


class Tracker(Feed):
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
        steps: "line", "paragraph", "sentence", a number of tokens, or a list of delimiters,
            which are literal text. With "given", steps open only where `new_step` says.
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
            The values are kept as float32, and are NaN where the logits are broken.
        extra_divergences: Your own measures for CSD and SFC by name, each a function from two
            [N, V] tensors of probabilities, which it must not change, to an [N] tensor. It is
            tried once on uniform distributions before the first token.
        width: Use only this many of the logits, such as `len(tokenizer)` for a padded head.
        sfc_memory_mb: The most to hold for SFC. Past it, the longest sequences lose theirs.
        max_rows: How many slots to reserve. It is needed only if `rows` is on a GPU, where it
            cannot be read, and names slots beyond the size of the batch.
        backend: As for `token_stats`.
        on_step: Called with each finished `Step`, in order, on another thread. The `finish` that
            leaves no sequence open waits for it. Its exception is raised by a `finish`, which
            then keeps the traces for the next. If it returns `stepdiv.STOP`, see `stopped`.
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
        on_step: OnStep | SharedCallback | None = None,
    ) -> None:
        config = TrackerConfig(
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
        self._callback: CallbackThread | None = None
        if not isinstance(on_step, SharedCallback | None):
            self._callback = CallbackThread(on_step)
            on_step = SharedCallback(self._callback.send, 0)
        super().__init__(config, None if on_step is None else LiveSteps(config, on_step))
        self._remote = RemoteSequences(self._config, self._live)
        self._unmatched = pattern_like_delimiters(self._config.rule)

    @property
    def settings(self) -> dict[str, Any]:
        """What each trace gets a copy of. A host may add what it knows, such as "model"."""
        return self._config.settings

    @property
    def nbytes(self) -> int:
        """The device memory that the open sequences' logits and distributions take."""
        return 0 if self._device is None else self._device.nbytes

    def stopped(self) -> dict[int, int]:
        """
        The open slots whose `on_step` has returned `stepdiv.STOP`, each with that step's index.

        A loop calls this after each token, which waits for nothing, and ends those sequences.
        Their traces then have the `finish_reason` "criterion".
        """
        return {} if self._live is None else self._live.stopped()

    def finish(self, rows: Slots = None, *, prompts: Prompts = None) -> list[Trace]:
        """
        The traces of these slots, or of all that are in use, in order. The slots become free.

        This waits for the device. `prompts` has the ids of each one's prompt, without padding.
        """
        raw, stops = self._drain(rows, prompts)
        traces = self._assemble(raw, prompts)
        for place, index in stops.items():
            end_as_stopped(traces[place], index)
        return traces

    def finish_packed(self, rows: Slots = None) -> list[list[bytes | None]]:
        """The part of `finish` that needs the device, for a host whose model is in a worker."""
        return [raw.packed() for raw in self._drain(rows, None)[0]]

    def unpack(self, packed: Sequence[Any], *, prompts: Prompts = None) -> list[Trace]:
        """The rest of `finish`, on what a tracker with the same options has packed."""
        check_prompts(prompts, len(packed))
        return self._assemble([RawTrace.unpacked(each, self._config) for each in packed], prompts)

    def peek_packed(self, known: Mapping[int, int], *, csd: bool = False) -> list[Any]:
        """
        Open slots' records, after as many as are known of each. This waits for the device.

        With `csd`, each comes in a list beside the divergences that its steps need for `Step.csd`.
        """
        if self._device is None:
            return [[b"", b""] if csd else b"" for _ in known]
        self._settle(self._device, host_slots(known))
        if csd:
            return peek_with_csd(self._device, self._config, known)
        return [self._device.log.peek(slot)[n:].tobytes() for slot, n in known.items()]

    def follow_packed(self, row: int, packed: bytes | Packed, *, last: bool = False) -> Columns:
        """
        Give `on_step` the steps in what another tracker has packed, and return the statistics of
        the new tokens. It takes each peek in turn, and `last` what `finish_packed` gave.
        """
        return stat_columns(self._remote.follow(row, packed, last), self._config)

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
        row = usable_logits(logits, self._config.width, None)[:1]
        self.observe(row, [0], previous_tokens=[PADDING])
        self.commit([PADDING], [0])
        self.discard([0])
        assert self._device is not None
        self._device.reserve_steps()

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
        if self._live is not None:
            self._live.forget(slots)
        self._open.difference_update(slots)
        self._observed.difference_update(slots)

    def _drain(self, rows: Slots, prompts: Prompts) -> tuple[list[RawTrace], dict[int, int]]:
        """The sequences, and by their place the step at which `on_step` ended some of them."""
        wanted, device = None if rows is None else host_slots(rows), self._device
        if device is None:
            check_prompts(prompts, len(wanted or ()))
            return [RawTrace.empty(self._config) for _ in wanted or ()], {}
        settled = self._settle(device, wanted)
        check_slots(device)
        slots = sorted(self._open | device.log.slots()) if wanted is None else wanted
        check_prompts(prompts, len(slots))
        records = {slot: own for slot in slots if len(own := device.log.peek(slot))}
        for slot, own in records.items():
            self._check_records(device, slot, own)
        self._report_last_steps(device, slots)
        tables = device.divergences(
            {
                slot: End(int(own["step"][-1]), last_step_joins(own, self._config))
                for slot, own in records.items()
            }
        )
        raw = {
            slot: RawTrace(records[slot], *own) for slot, own in zip(records, tables, strict=True)
        }
        stops = {}
        if self._live is not None:
            stops = self._live.heard_stops(slots)
            self._live.forget(slots)
        if wanted is None:
            self._device, self._open, self._observed = None, set(), set()
        else:
            self._clear(device, settled)
        return [raw.get(slot) or RawTrace.empty(self._config) for slot in slots], stops

    def _report_last_steps(self, device: DeviceTracker, slots: list[int]) -> None:
        device.end_live_steps(slots)
        if self._callback is not None and self._live is not None:
            if (self._open | device.log.slots()).issubset(slots):
                self._callback.wait()
            self._callback.raise_error("finish() again gives them")
            if self._live.ignored_a_stop():
                refuse_stop(
                    "only your loop can end a sequence, and it never called tracker.stopped(). "
                    "No trace is lost: finish() again gives them"
                )

    def _check_records(self, device: DeviceTracker, slot: int, records: Records) -> None:
        try:
            check_records(records, device.width)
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
