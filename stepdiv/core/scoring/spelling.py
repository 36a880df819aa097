"""Cuts a response into the tokens that its model would have written."""

import copy
from typing import Any

from stepdiv.core.tracking.vocabulary import vocabulary_of


def _checkpoints_own(tokenizer: Any) -> Any:
    from tokenizers import Tokenizer
    from transformers.utils import cached_file

    try:
        path = cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
    except (OSError, ValueError):  # it was not loaded from a checkpoint
        return None
    return Tokenizer.from_file(path).pre_tokenizer if path else None


def speller_of(tokenizer: Any) -> Any:
    """
    A copy of the tokenizer's core, with the checkpoint's rule for splitting off digits, if any.

    transformers 5 drops that rule for SmolLM2 and others. "\\n\\n4" then becomes tokens that the
    model never writes, and a digit that it was sure of gets a log-probability near −10.
    """
    derived = vocabulary_of(tokenizer).derived
    if speller_of not in derived:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "this tokenizer gives no character offsets, so pass token ids as responses"
            )
        speller = copy.deepcopy(tokenizer.backend_tokenizer)
        speller.no_padding()
        speller.no_truncation()
        if "Digits(" in repr(own := _checkpoints_own(tokenizer)):
            speller.pre_tokenizer = own
        derived[speller_of] = speller
    return derived[speller_of]
