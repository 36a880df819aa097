"""Text to the tokens that a model would have written for it, with each one's place in the text."""

import copy
import re
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from stepdiv.core.tracking.vocabulary import is_mistrals, token_texts, vocabulary_of

_ANCHOR = "\ue000"  # a private character, which merges with nothing


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]


def _backend_tokenizer(tokenizer: Any) -> Any:
    """
    A copy of the tokenizer's core, with the checkpoint's rule for splitting off digits, if any.

    transformers 5 drops that rule for SmolLM2 and others. "\\n\\n4" then becomes tokens that the
    model never writes, and a digit that it was sure of gets a log-probability near −10.
    """
    from transformers.utils import cached_file

    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    try:
        path = cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True)
    except (OSError, ValueError):  # it was not loaded from a checkpoint
        return backend
    if path and "Digits(" in repr(own := backend.from_file(path).pre_tokenizer):
        backend.pre_tokenizer = own
    return backend


def _as_a_start(tokenizer: Any, text: str) -> Encoded:
    vocabulary = vocabulary_of(tokenizer)
    if not hasattr(tokenizer, "backend_tokenizer"):
        ids = tokenizer.encode(text, add_special_tokens=False)
        ends = accumulate(map(len, token_texts(tokenizer, vocabulary, ids)), initial=0)
        return Encoded(ids, list(pairwise(ends)))
    if _backend_tokenizer not in vocabulary.derived:
        vocabulary.derived[_backend_tokenizer] = _backend_tokenizer(tokenizer)
    encoded = vocabulary.derived[_backend_tokenizer].encode(text, add_special_tokens=False)
    return Encoded(encoded.ids, encoded.offsets)


def _as_a_continuation(tokenizer: Any, text: str) -> Encoded:
    """SentencePiece puts a space before a text, which a model that goes on would not write."""
    first = _as_a_start(tokenizer, "a").ids[0]
    if not vocabulary_of(tokenizer).piece(first).startswith(" "):
        return _as_a_start(tokenizer, text)
    ids, offsets = _as_a_start(tokenizer, _ANCHOR + text)
    skipped = sum(end <= 1 for _, end in offsets)
    if not hasattr(tokenizer, "backend_tokenizer"):  # where a character's first bytes have no text
        skipped = len(_as_a_start(tokenizer, _ANCHOR).ids)
    return Encoded(ids[skipped:], [(max(a - 1, 0), b - 1) for a, b in offsets[skipped:]])


def encode(tokenizer: Any, text: str, continues: bool = True) -> Encoded:
    """Special tokens that the text spells out are read as such, and none is added."""
    if not is_mistrals(tokenizer):
        return (_as_a_continuation if continues else _as_a_start)(tokenizer, text)
    names, whole, at = vocabulary_of(tokenizer).names, Encoded([], []), 0
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, names))})", text)):
        ids, offsets = (
            ([names[part]], [(0, len(part))])
            if part in names
            else (_as_a_continuation if continues or at else _as_a_start)(tokenizer, part)
        )
        whole.ids.extend(ids)
        whole.offsets.extend((at + a, at + b) for a, b in offsets)
        at += len(part)
    return whole
