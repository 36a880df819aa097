"""Whether two models' logits stand for the same tokens."""

import functools
import hashlib
import json
import os
from typing import Any

from stepdiv.core.tracking.vocabulary import text_of, vocabulary_of

DIFFERENT = "the models have different vocabularies, so their logits cannot be compared"


def _added_ids(tokenizer: Any) -> set[int]:
    """Fine-tuning often renames or adds some of these, and leaves the rest of the vocabulary."""
    return set(vocabulary_of(tokenizer).names.values())


def check_same_vocabulary(tokenizer: Any, other: Any, other_name: str) -> None:
    ours, theirs = ({i: name for name, i in x.get_vocab().items()} for x in (tokenizer, other))
    differing = {i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)}
    # A GGUF file names the padding of its head, past the tokenizer's end.
    differing = {i for i in differing if i in ours or not theirs[i].startswith("[PAD")}
    if differing and (differing := differing - _added_ids(tokenizer) - _added_ids(other)):
        i = min(differing)
        raise ValueError(
            f"{DIFFERENT}: token {i} is {ours.get(i)!r} in the tokenizer, and {theirs.get(i)!r} in "
            f"{other_name}"
        )


@functools.lru_cache(2)
def _tokenizer_at(name: str, version: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, local_files_only=True)


def check_own_tokenizer(model: Any, tokenizer: Any) -> None:
    """Against the tokenizer that lies with the model's files, if one does."""
    from transformers.utils import cached_file

    name = model.config.name_or_path
    if not name or name == tokenizer.name_or_path:
        return
    try:
        path = cached_file(name, "tokenizer_config.json", local_files_only=True)
        if path is None:
            return
        own = _tokenizer_at(name, str(os.stat(path).st_mtime_ns))
    except (OSError, ValueError):
        return
    check_same_vocabulary(tokenizer, own, name)


def shared_width(width: int, other_width: int, tokenizer: Any) -> int:
    """How many logits to compare. Heads of two widths are cut to the tokenizer's."""
    if width == other_width:
        return width
    size, narrow = len(vocabulary_of(tokenizer).pieces), min(width, other_width)
    padding = max(width, other_width) - size
    if padding >= max(128, size // 50) or not _added_ids(tokenizer).issuperset(range(narrow, size)):
        raise ValueError(
            f"{DIFFERENT}: their heads have {width:,} and {other_width:,} entries, and the "
            f"tokenizer has {size:,} tokens, which is more than a difference of padding"
        )
    return min(narrow, size)


def text_of_ids(tokenizer: Any, ids: list[int]) -> str:
    return text_of(tokenizer, vocabulary_of(tokenizer), ids)


def vocabulary_checksum(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
