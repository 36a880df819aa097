"""What `score` needs of whatever reads its texts, and the reader that a model is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.scoring.adapters import adapter_of
from stepdiv.core.scoring.answer_probe import CUE, probe_answers
from stepdiv.core.scoring.cpu_products import quick_products
from stepdiv.core.scoring.offloading import input_device
from stepdiv.core.scoring.pooling import pool
from stepdiv.core.scoring.sharing import evaluating
from stepdiv.core.scoring.split_model import check_fits, chunks, output_layer
from stepdiv.core.scoring.teacher_forcing import ForcedPass, choose_layer, teacher_force
from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.trace.trace import Trace


class Reader(ABC):
    """For each batch, `score` calls `read`, goes through `logits`, and calls `add_columns`."""

    settings: dict[str, Any]
    """What each trace records of it."""
    end_ids: list[int | None]
    continues: bool
    """False for an encoder-decoder, whose response is a sequence of its own."""
    width: int
    """Of the logits. Known after `read`."""

    def probe(self, tokenizer: Any, hidden_states: bool | int, answer_probe: bool | str) -> None:
        """Take these two options of `score`."""
        if hidden_states is not False or answer_probe:
            raise ValueError("hidden_states and answer_probe need the model itself")

    @abstractmethod
    def check(self, text: Tokenized, number: int) -> None:
        """Raise a ValueError if it cannot read this text, which has that place among them all."""

    def running(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    @abstractmethod
    def read(self, batch: Sequence[Tokenized], numbers: Sequence[int]) -> list[Tensor]:
        """The [T, H] states from which the head predicts each response."""

    @abstractmethod
    def head(self, states: Tensor) -> Tensor: ...

    def logits(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Of the batch's padded states, a chunk at a time: which tokens, and their logits."""
        return ((chunk, self.head(states[:, chunk])) for chunk in chunks(states, self.width))

    def add_columns(self, batch: Sequence[Tokenized], traces: list[Trace]) -> None:
        return None


class ModelReader(Reader):
    """`around` is entered for every call of the model, as to turn its adapters off."""

    def __init__(
        self, model: Any, around: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        output_layer(model)  # refuses what is not a language model
        self.model, self.around = model, around
        with around():
            adapter = adapter_of(model)
        self.settings = {"model": model.config.name_or_path or None, "adapter": adapter}
        self.end_ids = np.ravel(model.generation_config.eos_token_id).tolist()
        self.continues = not model.config.is_encoder_decoder
        self.probe(None, False, False)

    def probe(self, tokenizer: Any, hidden_states: bool | int, answer_probe: bool | str) -> None:
        self._tokenizer, self._layer = tokenizer, choose_layer(self.model, hidden_states)
        self._cue = CUE if answer_probe is True else answer_probe

    def check(self, text: Tokenized, number: int) -> None:
        for row in text.rows():
            check_fits(self.model, *row)

    def running(self) -> AbstractContextManager[Any]:
        return evaluating(self.model)

    def read(self, batch: Sequence[Tokenized], numbers: Sequence[int]) -> list[Tensor]:
        with self.around(), quick_products(input_device(self.model)):
            self._forced = self._force(batch)
        self.split, self.width = self._forced.split, self._forced.split.width
        return self._forced.predicting

    def head(self, states: Tensor) -> Tensor:
        with self.around(), quick_products(states.device):
            return self.split.head(states)

    def add_columns(self, batch: Sequence[Tokenized], traces: list[Trace]) -> None:
        forced = self._forced
        del self._forced  # or its cache would outlive the batch
        if self._layer is not None:
            for trace, hidden in zip(traces, forced.hidden, strict=True):
                pool(trace, hidden, self._layer)
        if self._cue:
            with self.around():
                probe_answers(forced, self._tokenizer, list(batch), traces, self._cue)

    def _force(self, batch: Sequence[Tokenized]) -> ForcedPass:
        """The states of a text that takes several rows are put end to end."""
        rows, layer = [text.rows() for text in batch], self._layer or False
        prompts, responses = zip(*chain.from_iterable(rows), strict=True)
        if len(prompts) == len(batch):
            return teacher_force(
                self.model, prompts, responses, hidden_states=layer, keep_cache=bool(self._cue)
            )
        forced = teacher_force(self.model, prompts, responses, hidden_states=layer)
        bounds = list(pairwise(accumulate(map(len, rows), initial=0)))

        def joined(states: list[Tensor]) -> list[Tensor]:
            return [torch.cat(states[start:stop]) for start, stop in bounds if states]

        predicting, final, hidden = map(joined, (forced.predicting, forced.final, forced.hidden))
        return ForcedPass(forced.split, predicting, final, hidden, None)
