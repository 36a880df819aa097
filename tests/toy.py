"""A small byte-level tokenizer, and sequences with made-up logits to feed a tracker."""

import functools
import math

import numpy as np
import torch
from checking import assert_close
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import stepdiv
from stepdiv.core.ops import layout, reference
from stepdiv.core.ops.samples import peaked_logits

WORDS = [".\n\n", "\n\n", ".\n", " B", " is", "So", "$$", "\nB", "12", " 7", "Step", "中", " \n"]
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def _spelled(text):
    return _BYTES.pre_tokenize_str(text)[0][0]


@functools.cache
def tokenizer():
    names = sorted(_BYTES.alphabet()) + [_spelled(word) for word in WORDS]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = _BYTES, decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<pad>")
    made.add_special_tokens({"additional_special_tokens": ["<sep>"]})
    made.add_tokens(["<think>", "</think>"])
    return made


def encode(*parts):
    """A part in WORDS, or a tag, is one token. Any other is a token for each byte."""
    ids = []
    for part in parts:
        if part in WORDS:
            ids.append(tokenizer().convert_tokens_to_ids(_spelled(part)))
        else:
            ids += tokenizer().encode(part)
    return ids


def logits_for(ids, seed=0, width=300):
    return peaked_logits(len(ids), width, seed=seed) / 2


def track(ids, on=None, logits=None, include=None, **options):
    """The trace of one sequence."""
    logits = logits_for(ids) if logits is None else logits
    tracker = stepdiv.Tracker(tokenizer(), backend=on.backend if on else "auto", **options)
    logits = on(logits) if on else logits
    for t, token in enumerate(ids):
        tracker.update(logits[t : t + 1], [token], include=include and include[t : t + 1])
    (trace,) = tracker.finish()
    return trace


def assert_numbers(trace, logits, weights=None, prefix="", temperature=1.0, k=0):
    """Every number of a trace, against float64 on its logits, given its own step boundaries."""
    stats = reference.token_stats(logits, torch.as_tensor(trace.token_ids), temperature, k)
    if not k:
        del stats["top_k_confidence"]
    for name, values in stats.items():
        assert_close(trace.tokens[name], values, name)
    weights = np.ones(trace.n_tokens) if weights is None else np.asarray(weights, float)
    rows = [reference.log_softmax(row, temperature) for row in logits.cpu().double().numpy()]
    p = np.exp([np.full(logits.shape[1], math.nan) if row is None else row for row in rows])
    steps = []
    for i in range(trace.n_steps):
        mine = (trace.tokens["step"] == i) & (weights > 0)
        share = weights[mine] / weights[mine].sum()
        for name, values in stats.items():
            mean = share @ values[mine] if mine.any() else math.nan
            assert_close(trace.steps[prefix + name][i], mean, name)
        mean = share @ p[mine]
        steps.append(np.log(np.maximum(mean, 2.0**-126)) if mean.sum() > 0.5 else None)
    tables = [(trace.csd, steps[1:])]
    if trace.sfc and not trace.sfc_missing:
        tables.append((trace.sfc, steps[-1:] * (len(steps) - 1)))
    for table, others in tables:
        pairs = [reference.measures(*pair) for pair in zip(steps[:-1], others, strict=True)]
        for m, name in enumerate(layout.MEASURES):
            assert_close(table[prefix + name], [pair[m] for pair in pairs], name)


def assert_same(a, b):
    """Two traces that are equal in every field."""
    np.testing.assert_equal(vars(a), vars(b))
