"""
Traces for the ways of decoding that show a processor other logits than the returned tokens' own.

They run untouched, and one more forward pass over what they return gives the numbers.
"""

import functools
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import StoppingCriteriaList

from stepdiv.core.scoring.score import score
from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.trace.trace import Trace
from stepdiv.hosts.cutting import ConfidenceCut
from stepdiv.hosts.hooks import end_ids_of, reason_of, refuse, sampling_of, unpadded_prompts

_PLAIN_INPUTS = ("inputs", "input_ids", "attention_mask")
_CHILD = "__child#"  # parts the id of a request from the number of a further sample


class Returned(NamedTuple):
    """A sequence that is to be rescored."""

    prompt: list[int]
    response: list[int]
    finish_reason: str
    sample: int
    sampling: dict[str, float]


def rescore(
    model: Any, tokenizer: Any, sequences: Sequence[Returned], options: Mapping[str, Any]
) -> list[Trace]:
    texts: list[Any] = [
        Tokenized(x.prompt, x.response, np.ones(len(x.response), bool)) for x in sequences
    ]
    traces = score(model, tokenizer, [x.prompt for x in sequences], texts, **options)
    for trace, sequence in zip(traces, sequences, strict=True):
        trace.sample, trace.settings["sampling"] = sequence.sample, sequence.sampling
        trace.end(sequence.finish_reason)
    return traces


class _NotingCriteria(StoppingCriteriaList):
    """Notes each sequence that a criterion ends, since the output shows it only as padding."""

    def __init__(self, criteria: list[Any], ended: dict[tuple[int, ...], str]) -> None:
        super().__init__(criteria)
        self._ended = ended

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        stopped = input_ids.new_zeros(len(input_ids)).bool()
        for criterion in self:
            done = (stopped.new_zeros(len(stopped)) | criterion(input_ids, scores, **kwargs)).bool()
            if reason := reason_of(criterion):
                for row in input_ids[done].tolist():
                    self._ended.setdefault(tuple(row), reason)
            stopped = stopped | done
        return stopped


class RescoredCall:
    """One `generate` by beam search, assisted decoding or prompt lookup."""

    def __init__(
        self, model: Any, mode: str, given: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> None:
        """`given` are the keywords of `generate`, and `arguments` of `_get_logits_processor`."""
        self._model, self._mode, self._config = model, mode, arguments["generation_config"]
        self._start, self._source = (
            arguments["input_ids_seq_length"],
            arguments.get("encoder_input_ids"),
        )
        self._mask = (arguments.get("model_kwargs") or {}).get("attention_mask")
        self._ended: dict[tuple[int, ...], str] = {}
        self._end_ids: list[int] = []
        others = [
            name
            for name, value in given.items()
            if isinstance(value, Tensor | Mapping) and name not in _PLAIN_INPUTS
            if not name.endswith("_token_id") and not name.startswith(("negative_", "sequence_"))
        ]
        if model.config.is_encoder_decoder:
            if self._source is None or self._source.is_floating_point():
                others.append("inputs that are not tokens")
        elif self._mask is not None and self._mask.shape[-1] > self._start:
            others.append("a cache of tokens that input_ids leave out")
        if others:
            refuse(
                f"{mode} with {others[0]}: it scores the returned tokens again, from tokens alone"
            )

    def watch(self, criteria: list[Any]) -> StoppingCriteriaList:
        if any(isinstance(criterion, ConfidenceCut) for criterion in criteria):
            refuse(
                f"{self._mode} with a ConfidenceCut, which needs each token's confidence at once"
            )
        self._end_ids = end_ids_of(criteria)
        return _NotingCriteria(criteria, self._ended)

    def returned(self, output: Any) -> list[Returned]:
        sequences = getattr(output, "sequences", output)
        prompts = unpadded_prompts(
            self._model, sequences[:, : self._start], self._source, self._mask
        )
        samples, sampling = self._config.num_return_sequences or 1, sampling_of(self._config)
        return [
            Returned(prompt.tolist(), *self._response(row), i % samples, sampling)
            for i, (prompt, row) in enumerate(zip(prompts, sequences.tolist(), strict=True))
        ]

    def _response(self, row: list[int]) -> tuple[list[int], str]:
        """Without its padding, and why it ended. The padding may be an end token again."""
        last = len(row)
        while last > self._start + 1 and row[last - 2] == row[-1]:
            last -= 1
        for length in range(max(last - 1, self._start + 1), len(row) + 1):
            reason = "stop" if row[length - 1] in self._end_ids else None
            if reason := reason or self._ended.get(tuple(row[:length])):
                return row[self._start : length], reason
        return row[self._start :], "length"


def _from_manager(output: Any, end_ids: Collection[int], sampling: dict[str, float]) -> Returned:
    """From continuous batching's `GenerationOutput`."""
    response, child = list(output.generated_tokens), output.request_id.partition(_CHILD)[2]
    reason = "stop" if response and response[-1] in end_ids else "length"
    if output.error is not None or output.status.name != "FINISHED":
        reason = "interrupted"
    sample = int(child) + 1 if child.isdecimal() else 0
    return Returned(list(output.prompt_ids), response, reason, sample, sampling)


class ManagedRequests:
    """Those that one recording has given to continuous-batching managers, and their results."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._makers: dict[tuple[int, str], Callable[[Any], Returned]] = {}
        self._outputs: dict[tuple[int, str], dict[str, Any]] = {}

    def add(self, manager: Any, request_id: str, options: Mapping[str, Any]) -> None:
        config, end_ids = manager.generation_config, options.get("eos_token_id")
        end_ids = np.ravel(config.eos_token_id if end_ids is None else end_ids).tolist()
        make = functools.partial(
            _from_manager, end_ids=end_ids, sampling=sampling_of(config, options)
        )
        with self._lock:
            self._makers[id(manager), request_id] = make

    def note(self, manager: Any, output: Any) -> None:
        key = id(manager), output.request_id.partition(_CHILD)[0]
        with self._lock:
            if key in self._makers:
                self._outputs.setdefault(key, {})[output.request_id] = output

    def take(self) -> list[tuple[str, Returned]]:
        """What has come back, with its id, in the order of the requests."""
        with self._lock:
            makers, outputs, self._makers, self._outputs = self._makers, self._outputs, {}, {}
        return [
            (name, make(output))
            for key, make in makers.items()
            for name, output in sorted(outputs.get(key, {}).items())
        ]
