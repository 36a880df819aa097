"""What each token of a tokenizer spells."""

import codecs
import re
import weakref
from collections.abc import Sequence
from typing import Any

from stepdiv.core.answers.markers import KNOWN, TAG

_TAGS = {tag for form in KNOWN for tag in TAG.findall("".join(form))}

# Byte-level tokenizers write printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class Vocabulary:
    """
    Attributes:
        pieces: Each token's text in the middle of a sequence; "" for a special token. The bytes of
            a character that is split between tokens are written as surrogate escapes.
        names: The ids of the added and special tokens, by their text.
        derived: Tables that were computed from the pieces, kept for the next tracker.
    """

    def __init__(self, tokenizer: Any) -> None:
        ids = tokenizer.get_vocab()
        # Decoders treat a sequence's first token apart, so each is decoded after an anchor.
        anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        skipped = len(_decode(tokenizer, [anchor])[0])
        texts = _decode(tokenizer, [[*anchor, i] for i in ids.values()])
        self.pieces = [""] * (max(ids.values()) + 1)
        for (name, i), text in zip(ids.items(), texts, strict=True):
            self.pieces[i] = _with_bytes(text[skipped:], name)
        if is_mistrals(tokenizer):  # Tekken's parts of characters all have one name
            core = tokenizer.tokenizer.instruct_tokenizer.tokenizer
            if hasattr(core, "id_to_byte_piece"):
                first = core.num_special_tokens
                parts = map(core.id_to_byte_piece, range(first, core.n_words))
                self.pieces[first:] = [part.decode(errors="surrogateescape") for part in parts]
        self.names = {name: ids[name] for name in sorted(_TAGS) if name in ids}
        self.names |= {name: i for name, i in ids.items() if not self.pieces[i] and TAG.match(name)}
        self.names |= {token.content: i for i, token in _added(tokenizer).items()}
        self._special = {token: name for name, token in self.names.items()}
        self.derived: dict[Any, Any] = {}

    def with_special_tokens(self) -> list[str]:
        """The pieces, with each special token spelled out."""
        texts = list(self.pieces)
        for name, token in self.names.items():
            texts[token] = name
        return texts

    def spelled(self, token: int) -> str:
        return self.piece(token) or self._special.get(token, "")

    def spell_out(self, ids: Sequence[int], texts: Sequence[str]) -> list[str]:
        """The tokens' `texts`, with those of the special ones filled in."""
        return [x if self.piece(i) else self.spelled(i) for i, x in zip(ids, texts, strict=True)]

    def piece(self, token: int) -> str:
        """The head may be wider than the tokenizer. Its extra tokens spell nothing."""
        return self.pieces[token] if 0 <= token < len(self.pieces) else ""


def _added(tokenizer: Any) -> dict[int, Any]:
    return {} if is_mistrals(tokenizer) else tokenizer.added_tokens_decoder


def is_mistrals(tokenizer: Any) -> bool:
    """Mistral's own class has no template, added tokens or offsets, and reads no tag in text."""
    return type(tokenizer).__name__.startswith("MistralCommon")


def _decode(tokenizer: Any, sequences: list[list[int]]) -> list[str]:
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return tokenizer.batch_decode(sequences, **options)


def _with_bytes(text: str, name: str) -> str:
    if "\ufffd" not in text:
        return text
    if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5]).decode(errors="surrogateescape")
    if all(character in _BYTE_OF for character in name):
        return bytes(map(_BYTE_OF.__getitem__, name)).decode(errors="surrogateescape")
    return text


_known: weakref.WeakKeyDictionary[Any, tuple[Any, Vocabulary]] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Reading a large vocabulary takes a second or two, so it is done once for each tokenizer."""
    if not (hasattr(tokenizer, "get_added_vocab") or is_mistrals(tokenizer)):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}; "
            "for a multimodal processor, pass its .tokenizer"
        )
    added = [(i, token.special) for i, token in _added(tokenizer).items()]
    if tokenizer not in _known or _known[tokenizer][0] != added:
        _known[tokenizer] = added, Vocabulary(tokenizer)
    return _known[tokenizer][1]


def template_of(tokenizer: Any) -> Any:
    return getattr(tokenizer, "chat_template", None)


def text_of(tokenizer: Any, vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    return _decode(tokenizer, [[i for i in ids if 0 <= i < len(vocabulary.pieces)]])[0]


def token_texts(tokenizer: Any, vocabulary: Vocabulary, ids: Sequence[int]) -> list[str]:
    """
    The tokenizer's own decoding of `ids`, cut into one string for each token.

    A character that is split between tokens goes to the one that completes it.
    """
    text = text_of(tokenizer, vocabulary, ids)
    characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
    texts, start, last = [], 0, 0
    for position, token in enumerate(ids):
        piece = vocabulary.piece(token)
        last = position if piece else last
        piece = characters.decode(piece.encode(errors="surrogateescape"))
        if not text.startswith(piece, start):
            # A decoder may drop or add spaces, and has its own way with stray bytes.
            core = piece.strip().lstrip("\ufffd")
            found = text.find(core, start, start + len(piece) + 8)
            piece = text[start : found + len(core)] if found >= 0 else ""
        texts.append(piece)
        start += len(piece)
    if texts:
        texts[last] += text[start:]
    return texts
