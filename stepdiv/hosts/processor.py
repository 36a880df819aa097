"""stepdiv as a plain transformers LogitsProcessor."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, StopStringCriteria

from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking import check_options
from stepdiv.core.tracking.callbacks import (
    CallbackThread,
    OnStep,
    OnStop,
    SharedCallback,
    Step,
    refuse_stop,
)
from stepdiv.core.tracking.config import EndIds, parse_end_ids
from stepdiv.core.tracking.rules import parse_rule
from stepdiv.core.tracking.tracker import TrackerOptions
from stepdiv.core.tracking.vocabulary import vocabulary_of
from stepdiv.hosts.generation import Generation, tracker_for

_MOST_UNFINISHED_BYTES = 4e9
_BEYOND_CHANCE = 9.0  # nats, which is about one in 10,000
_NEAR_TIE = 1.0  # nats; sampling at a low temperature looks greedy but for such ties
_USE_RECORD = "Use stepdiv.record for these"
_NOT_PLAIN = (
    "Beam search, assisted decoding and prompt lookup show a processor other logits than those of "
    f"the returned tokens. {_USE_RECORD}"
)


class StepDivProcessor(LogitsProcessor):
    """
    Watches the scores that `generate` passes it, and returns them untouched.

        processor = StepDivProcessor(tokenizer)
        traces = processor.finish(model.generate(**inputs, logits_processor=[processor]))

    It sees the scores after penalties and bans, and before temperature, top-k and top-p. It cannot
    see the generation config. `record` has neither limit.

    `finish` raises if a row seems to have been padded after another stopping criterion: if it ends
    in the tokenizer's padding, or in a token that its scores did not choose. A prompt exactly as
    long as the output before it looks like a continuation, and is refused too.

    Args:
        tokenizer: The model's tokenizer.
        eos_token_id: The id or ids that end a sequence, if not the tokenizer's.
        stop_strings: The `stop_strings` that `generate` is given.
        on_step: Called with each finished `Step`, in order, on another thread. `finish` waits for
            it and raises its exception, and then keeps the traces for the next `finish`. To end a
            sequence by returning `stepdiv.STOP`, it needs `stopping_criterion`.
        **options: Those of `Tracker`.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        eos_token_id: EndIds = None,
        stop_strings: str | Sequence[str] | None = None,
        on_step: OnStep | None = None,
        **options: Unpack[TrackerOptions],
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        parse_rule(options.get("steps", "line"))
        check_options(tokenizer, **options)  # a wrong option is reported here, not during generate
        self._end_ids = parse_end_ids(eos_token_id, tokenizer)
        strings = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings or ())
        self._stop_strings = StopStringCriteria(tokenizer, strings) if strings else None
        self._generations: list[Generation] = []
        self._callback = None if on_step is None else CallbackThread(on_step)
        self._kept: list[Trace] = []
        """The traces of a `finish` that raised the callback's exception."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._generations and self._generations[-1].continues(input_ids):
            self._check_stop_strings(self._generations[-1], input_ids)
        else:
            self._begin(input_ids)
        self._generations[-1].observe(input_ids, scores)
        return scores

    def stopping_criterion(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        """Ends the sequences whose `on_step` returned STOP. Put it in `stopping_criteria`."""
        done = None
        if self._generations and self._generations[-1].continues(input_ids):
            self._check_stop_strings(self._generations[-1], input_ids)
            done = self._generations[-1].stopped_by_on_step(input_ids)
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool) if done is None else done

    def finish(self, output: Any) -> list[Trace]:
        """
        One trace for each generated sequence. The processor can then be used again.

        Args:
            output: What `generate` returned, which holds the last tokens. After several calls, a
                list of what each returned. From a pipeline, its result with `return_tensors=True`.
        """
        rows = list(_sequences(output))
        if self._generations or not self._kept:
            self._kept = self._finish_all(rows)
        if self._callback is not None:
            self._callback.wait()
            self._callback.raise_error("finish(output) again gives them")
        traces, self._kept = self._kept, []
        return traces

    def reset(self) -> None:
        """Forget what has not been finished, such as a `generate` that raised."""
        self._generations, self._kept = [], []

    def _finish_all(self, rows: list[np.ndarray]) -> list[Trace]:
        generations, self._generations = self._generations, []
        if not generations:
            raise RuntimeError(
                "the processor has seen no logits since it was last finished. Pass it as "
                'logits_processor=[processor]; cache_implementation="paged" and generate_batch '
                f"never call it. {_USE_RECORD}"
            )
        if (seen := sum(generation.size for generation in generations)) != len(rows):
            raise _mismatch(f"it saw {seen} sequences begin, and was given {len(rows)}")
        traces: list[Trace] = []
        for generation in generations:
            traces += self._finish(generation, rows[len(traces) : len(traces) + generation.size])
        return traces

    def _begin(self, input_ids: Tensor) -> None:
        if sum(each.tracker.nbytes for each in self._generations) > _MOST_UNFINISHED_BYTES:
            calls, self._generations = len(self._generations), []
            raise RuntimeError(
                f"the processor holds {calls} unfinished generate calls, and over 4 GB. Call "
                f"finish() after each, or use stepdiv.record. {_NOT_PLAIN}"
            )

        def send(step: Step, on_stop: OnStop) -> None:
            if self._callback is not None:
                self._callback.send(step, on_stop if generation.obeys_on_step else _refuse_stop)

        first_row = sum(each.size for each in self._generations)
        on_step = None if self._callback is None else SharedCallback(send, first_row)
        tracker = tracker_for(
            self._tokenizer, input_ids, eos_token_id=self._end_ids, on_step=on_step, **self._options
        )
        self._generations.append(generation := Generation(tracker, input_ids))

    def _check_stop_strings(self, generation: Generation, input_ids: Any) -> None:
        if self._stop_strings is not None:
            generation.stop(self._stop_strings(input_ids, None), "stop")

    def _finish(self, generation: Generation, rows: list[np.ndarray]) -> list[Trace]:
        start, prompts = generation.start, generation.prompt.cpu().numpy()
        length = start + generation.length
        # generate drops its last token if it ran one too far.
        if min(map(len, rows)) < max(length - 1, start + 1) or max(map(len, rows)) > length:
            raise _mismatch(f"it saw {length} tokens a sequence, and was given {len(rows[0])}")
        returned = np.stack(rows)
        if not np.array_equal(returned[:, :start], prompts):
            raise _mismatch("the prompts differ")
        sequences = torch.from_numpy(returned).to(generation.prompt.device)
        self._check_stop_strings(generation, sequences)
        pad = self._tokenizer.pad_token_id
        unpadded = [prompt[np.cumsum(prompt != pad) > 0] for prompt in prompts]
        traces = generation.finish(sequences, unpadded, logits="processed")
        for trace, row in zip(traces, returned[:, start:], strict=True):
            whole = trace.finish_reason != "length" or trace.n_tokens == generation.length
            if not whole or not np.array_equal(trace.token_ids, row[: trace.n_tokens]):
                raise _mismatch("the generated tokens differ")
        special = vocabulary_of(self._tokenizer).names.values()
        _check_ends(traces, returned[:, start:], pad, special)
        return traces


def _refuse_stop() -> None:
    refuse_stop(
        "a logits processor cannot end a sequence. Also give generate "
        "stopping_criteria=[processor.stopping_criterion], or use stepdiv.record"
    )


def _mismatch(detail: str) -> ValueError:
    return ValueError(
        f"the output is not what the processor saw being generated: {detail}. finish() needs the "
        f"whole output of every generate call since the last finish() or reset(). {_NOT_PLAIN}"
    )


def _shortfalls(trace: Trace) -> np.ndarray:
    """How far each token's log-probability is below that of the likeliest."""
    return np.nan_to_num(trace.tokens["max_logprob"] - trace.tokens["logprob"])


def _forced_ends(traces: list[Trace], returned: np.ndarray) -> list[int]:
    """
    The rows that end in a token, or a run of one, which the model would not have drawn.

    `generate` pads a row that a criterion has ended, whatever its scores, while another goes on.
    """
    rows = zip(traces, returned, strict=True)
    pads = {int(row[-1]) for trace, row in rows if trace.n_tokens < len(row)}
    lengths = [trace.n_tokens for trace in traces]
    tails, widest, logprob = [], 0.0, 0.0
    for trace in traces:
        start = np.flatnonzero(trace.token_ids != trace.token_ids[-1]).max(initial=0) + 1
        tails.append(_shortfalls(trace)[start:].max(initial=0))
        widest = max(widest, _shortfalls(trace)[:start].max())
        logprob += np.nansum(trace.tokens["logprob"][:start])
    is_greedy = widest == 0 and logprob < -_BEYOND_CHANCE
    return [
        i
        for i, trace in enumerate(traces)
        if tails[i] > (_NEAR_TIE if is_greedy else widest + _BEYOND_CHANCE)
        and pads <= {int(trace.token_ids[-1])}
        and sum(length >= trace.n_tokens for length in lengths) > 1
    ]


def _check_ends(
    traces: list[Trace], returned: np.ndarray, pad: int | None, special: Collection[int]
) -> None:
    """`generate` may pad with another token than the tokenizer's, and even with the end token."""

    def ends_in_padding(trace: Trace) -> bool:
        *before, last = trace.token_ids[-2:].tolist()
        return trace.cut_off and (last == pad or (before == [last] and last in special))

    if len(traces) < 2:
        return
    padded = {i for i, trace in enumerate(traces) if ends_in_padding(trace)}
    if padded := padded.union(_forced_ends(traces, returned)):
        raise ValueError(
            f"sequences {sorted(padded)} end in padding, or in a token that their scores did not "
            "choose, so their real ends are not known. Give the processor generate's eos_token_id "
            "and stop_strings, and put it last in logits_processor. Or use stepdiv.record, which "
            "follows any stopping criterion"
        )


def _sequences(output: Any) -> Iterator[np.ndarray]:
    if isinstance(output, Mapping):
        for key in ("sequences", "generated_token_ids"):
            if key in output:
                yield from _sequences(output[key])
                return
    elif isinstance(output, Tensor | np.ndarray):
        yield from _sequences(output.tolist())
        return
    elif isinstance(output, list | tuple):
        if output and isinstance(output[0], int):
            yield np.array(output, np.int64)
        else:
            for item in output:
                yield from _sequences(item)
        return
    raise TypeError(
        f"finish() needs the token ids that generate returned, got a {type(output).__name__} "
        "without them. With a pipeline, use stepdiv.record, or pass return_tensors=True"
    )
