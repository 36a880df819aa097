"""Reads each batch twice, and compares the two readings' logits a chunk at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepdiv.core.ops.divergence import divergences
from stepdiv.core.ops.layout import PADDING
from stepdiv.core.ops.stats import logprobs
from stepdiv.core.scoring.model_reader import ModelReader, Reader
from stepdiv.core.scoring.teacher_forcing import padded
from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.scoring.vocabularies import shared_width
from stepdiv.core.trace.departures import OTHER_TOKEN, PREFIX
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.assembly import step_means
from stepdiv.core.tracking.vocabulary import vocabulary_of

_MEASURES = ("kl", "reverse_kl", "js", "hellinger")
_COLUMNS = (*_MEASURES, "logprob", "same_top")


class ComparingReader(Reader):
    """
    To `score` it is `first`, and it adds the columns that compare `first` with `other`.

    Args:
        other_prompts: The ids that `other` reads in place of each text's prompt.
        options: Those given to `score`, of which the temperature, width and backend apply here.
    """

    def __init__(
        self,
        first: Reader,
        other: ModelReader,
        tokenizer: Any,
        other_prompts: Sequence[list[int]] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._first, self._other, self._other_prompts = first, other, other_prompts
        self._tokenizer, self._given_width = tokenizer, options.get("width")
        self._options = {x: options[x] for x in ("temperature", "backend") if x in options}
        self.end_ids, self.continues = first.end_ids, first.continues
        self.settings = first.settings | {f"other_{x}": other.settings[x] for x in other.settings}

    def probe(self, tokenizer: Any, hidden_states: bool | int, answer_probe: bool | str) -> None:
        self._first.probe(tokenizer, hidden_states, answer_probe)

    def check(self, text: Tokenized, number: int) -> None:
        self._first.check(text, number)
        self._other.check(self._for_other(text, number), number)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._first.running(), self._other.running():
            yield

    def read(self, batch: Sequence[Tokenized], numbers: Sequence[int]) -> list[Tensor]:
        states = self._first.read(batch, numbers)
        theirs = self._other.read([*map(self._for_other, batch, numbers)], numbers)
        self._other_states = pad_sequence(theirs, batch_first=True)
        self._responses, self.width = [text.response for text in batch], self._first.width
        return states

    def head(self, states: Tensor) -> Tensor:
        return self._first.head(states)

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        widths = self._first.width, self._other.width
        width = self._given_width or shared_width(*widths, self._tokenizer)
        tokens = padded(self._responses, PADDING, states.device)
        self._values = torch.zeros((len(_COLUMNS), *tokens.shape), device=states.device)
        self._tops = torch.zeros_like(tokens)
        for chunk, logits in super().logits(states):
            whole = self._other.head(self._other_states[:, chunk]).to(logits.device)
            whole, ids = whole[..., : self._given_width], tokens[:, chunk].to(logits.device)
            p, q, options = logits[..., :width], whole[..., :width], self._options
            between = divergences(p, q, measures=_MEASURES, mask=ids != PADDING, **options)
            logprob = logprobs(whole, ids[..., None], mask=ids != PADDING, **options)[..., 0]
            top = q.argmax(-1, keepdim=True)
            # Where several of p's tokens tie for the top, any of them is the same.
            same = (p.gather(-1, top)[..., 0] == p.amax(-1)).float()
            same = same.masked_fill(between.kl.isnan(), torch.nan)
            values = [*(getattr(between, name) for name in _MEASURES), logprob, same]
            self._values[:, :, chunk], self._tops[:, chunk] = torch.stack(values), top[..., 0]
            del whole, q
            yield chunk, logits

    def add_columns(self, batch: Sequence[Tokenized], traces: list[Trace]) -> None:
        self._first.add_columns(batch, traces)
        values, tops = self._values.cpu().numpy(), self._tops.tolist()
        spelled = vocabulary_of(self._tokenizer).spelled
        for row, trace in enumerate(traces):
            tokens, length = trace.tokens, trace.n_tokens
            for name, column in zip(_COLUMNS, values[:, row, :length], strict=True):
                tokens[PREFIX + name] = np.array(column)
                trace.steps[PREFIX + name] = step_means(column, tokens["included"], tokens["step"])
            pieces = (spelled(token).encode(errors="surrogateescape") for token in tops[row])
            tokens[OTHER_TOKEN] = [piece.decode(errors="replace") for piece in pieces][:length]

    def _for_other(self, text: Tokenized, number: int) -> Tokenized:
        if self._other_prompts is None:
            return text
        if text.contexts:
            raise ValueError(
                "its chat template rewrites earlier turns, so it cannot follow another prompt; "
                "compare each turn as a response of its own"
            )
        return replace(text, prompt=self._other_prompts[number])
