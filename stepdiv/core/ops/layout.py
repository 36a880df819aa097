"""Constants and field orders that every backend shares. csrc/layout.h has the same for C++."""

import dataclasses
from typing import NamedTuple

import torch

from stepdiv.core.ops.results import Divergences, TokenStats

MASKED = -65504.0
"""An entry at or below this has probability 0."""

PADDING = -100
"""The token id that stands for no token."""

SUM_SCALE = 2.0**32
"""Step sums hold probabilities times this, so that those near 2**-126 are not subnormal."""

JS_CEILING = 0.69314712
"""The largest float32 that is not above ln 2."""

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

# In the order of the results' fields.
STATS = tuple(field.name for field in dataclasses.fields(TokenStats))
MEASURES = tuple(field.name for field in dataclasses.fields(Divergences))

Scale = float | torch.Tensor
"""
1 / temperature: a number, or a contiguous float32 for each row.

A row whose scale is 0 is not read, and its results and gradient are 0. NaN makes it broken.
"""

ALL_MEASURES = 2 ** len(MEASURES) - 1


class PairOptions(NamedTuple):
    """How two rows are compared."""

    scale: Scale = 1.0
    measures: int = ALL_MEASURES
    """Bit i asks for MEASURES[i]. The others' results may be anything, and have weight 0."""
    beta: float = 0.5
    """p's share of the mixture in `js`."""


PLAIN_PAIR = PairOptions()

DENSE_STATS = 4
"""This many statistics, the first, have a gradient that singles out no entry."""

# How many floats a forward pass saves for the backward one: of a row, and of each side of a pair.
# A row's first is its largest logit. The rest are each backend's own.
SAVED_ROW_WORDS, SAVED_SIDE_WORDS = 5, 7

# A slot's state is one int32 for each of these.
STEP, RULE_STATE, TOKENS_IN_STEP, WAITING, TOKEN, FLAGS, PARITY = range(7)
FIELDS = 7

# What a slot's pending row of logits is waiting for.
NOTHING, ITS_TOKEN, NEXT_LAUNCH = range(3)

# What the caller says of a token, as bits.
CHOSEN, OPENS_STEP = 1, 2

ENDED = -1
"""The rule state after an end-of-sequence token."""

RECORD_HEAD = ("slot", "token", "step", "stamp")
"""The int32s that start a token's record. The bits of its float32 statistics follow."""

RECORD_WORDS = len(RECORD_HEAD) + len(STATS)

# GPU kernels cut a row into slices, each of which leaves this many floats and then its top k.
PARTIAL_WORDS = 8
LARGEST_GPU_K = 256
