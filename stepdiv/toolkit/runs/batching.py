"""Splits the work into batches, and halves one that has a bad row or does not fit in memory."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch

from stepdiv import Trace
from stepdiv.toolkit.files.problems import Problem

Work = Callable[[Sequence[Problem]], list[Trace]]

# On a CPU, on Apple's GPUs and in cuBLAS, torch raises a plain RuntimeError: only its text tells.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
_FITS_BEFORE_DOUBLING = 8


def split_into_batches(places: Sequence[int], size: int) -> list[list[int]]:
    """Cuts fall at multiples of `size`, so that a resumed run has a whole run's batches."""
    batches: list[list[int]] = []
    for _, group in groupby(places, lambda place: place // size):
        batch = list(group)
        if batches and len(batches[-1]) + len(batch) <= size:
            batches[-1] += batch
        else:
            batches.append(batch)
    return batches


def _lacks_memory(error: Exception) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or any(words in str(error) for words in _NO_MEMORY)


class AdaptiveBatcher:
    """A batch size that ran out of memory stays halved until several batches have fitted."""

    def __init__(self, work: Work, problems: Sequence[Problem], size: int) -> None:
        self._work, self._problems = work, problems
        self._size, self._most, self._fitted = size, size, 0

    def __call__(self, batch: list[int]) -> Iterator[tuple[list[int], list[Trace] | str]]:
        """Yields the places of some problems with their traces, or one place with its fault."""
        waiting = deque([batch])
        while waiting:
            part = waiting.popleft()
            if len(part) <= self._size:
                result = self._attempt([self._problems[place] for place in part])
                if len(part) == 1 or not isinstance(result, str):
                    yield part, result
                    continue
            half = (len(part) + 1) // 2
            waiting.extendleft([part[half:], part[:half]])

    def _attempt(self, problems: list[Problem]) -> list[Trace] | str:
        try:
            traces = self._work(problems)
        except (TypeError, ValueError) as error:
            return f"{problems[0].place}: {error}"
        except (MemoryError, RuntimeError) as error:
            if not _lacks_memory(error):
                raise
        else:
            self._fitted += 1
            if self._fitted == _FITS_BEFORE_DOUBLING:
                self._size, self._fitted = min(2 * self._size, self._most), 0
            return traces
        # Only here, past the handler, has the traceback let go of the failed attempt's tensors.
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        if len(problems) > 1:
            self._size, self._fitted = (len(problems) + 1) // 2, 0
            warnings.warn(
                f"a batch of {len(problems)} ran out of memory; going on with {self._size}",
                stacklevel=1,
            )
        return f"{problems[0].place}: it runs out of memory, even by itself"
