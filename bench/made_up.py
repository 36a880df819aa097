"""A tokenizer of any size and a large model, so that the benchmarks need no download."""

import functools
import itertools
import string
from typing import Any

import torch
from sizes import DEVICE
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config


@functools.cache
def tokenizer_of(size: int) -> Any:
    """Short words, one in 25 of which ends a line, so random tokens make steps of that length."""
    words = (
        "".join(w) for n in range(1, 5) for w in itertools.product(string.ascii_lowercase, repeat=n)
    )
    names = {word + "\n" * (i % 25 == 24): i for i, word in zip(range(size), words, strict=False)}
    core = Tokenizer(models.WordLevel(names, "a"))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def qwen_7b_shape(**changes: int) -> Any:
    """Qwen2.5-7B's architecture with random weights."""
    shape = {
        "vocab_size": 152_064,
        "hidden_size": 3584,
        "intermediate_size": 18_944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    with torch.device(DEVICE):
        config = Qwen2Config(**shape | changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
