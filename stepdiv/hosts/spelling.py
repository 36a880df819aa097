"""The text of a reply's tokens, which may come as bytes or as their vocabulary spells them."""

import codecs
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stepdiv.hosts.reply_choice import as_bytes

SPECIAL = re.compile(
    r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|</?s>|<(?:[be]os|pad|\w+_of_turn)>|\[/?(?:THINK|INST)\]"
)
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}


class Spelling(NamedTuple):
    """Columns with a row for each token."""

    pieces: list[str]
    """As a `Vocabulary` has them, with a part of a character escaped."""
    texts: list[str]
    """With each character in the token that completes it. A special token has none."""
    spelled: list[str]
    """The same, with the special tokens written out."""


def _byte_level(token: str) -> str | bytes:
    return bytes(map(_BYTES.__getitem__, token)) if _BYTES.keys() >= {*token} else token


def _sentence_piece(token: str) -> str | bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token if SPECIAL.fullmatch(token) else token.replace("▁", " ")


def _decoded(tokens: Sequence[str | bytes]) -> tuple[list[str], list[str]]:
    """Their pieces and their texts."""
    if bytes not in set(map(type, tokens)):
        return [*map(str, tokens)], [*map(str, tokens)]
    parts = list(map(as_bytes, tokens))
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    texts = list(map(decoder.decode, parts))
    texts[-1] += decoder.decode(b"", final=True)
    return [part.decode(errors="surrogateescape") for part in parts], texts


def _closest(tokens: Sequence[str | bytes], text: str) -> tuple[list[str], list[str]]:
    """The reading that shares most characters with the text. With no text, the marks decide."""
    pieces, texts = _decoded(tokens)
    whole = "".join(texts)
    if whole == text or (whole.isascii() and "<0x" not in whole):
        return pieces, texts
    byte_level, sentence_piece = (
        _decoded([*map(respell, texts)]) for respell in (_byte_level, _sentence_piece)
    )
    if text:
        wanted = Counter(text)
        return max(
            [(pieces, texts), sentence_piece, byte_level],
            key=lambda reading: (Counter("".join(reading[1])) & wanted).total(),
        )
    if " " in whole:  # which no vocabulary writes
        return pieces, texts
    if "Ġ" in whole or "Ċ" in whole:
        return byte_level
    return sentence_piece if "▁" in whole or "<0x" in whole else (pieces, texts)


def spelling_of(tokens: Sequence[str | bytes], text: str, special: Collection[str]) -> Spelling:
    """`text` is all that the reply gives as text. What is like a tag and stands there is text."""
    pieces, spelled = _closest(tokens, text)
    if spelled[0].startswith("token_id:"):
        raise ValueError("the reply's tokens are ids; leave out return_tokens_as_token_ids")
    tags = filter(SPECIAL.fullmatch, set(spelled))
    hidden = {*special, *(tag for tag in tags if "|" in tag or tag not in text)}
    if not hidden:
        return Spelling(pieces, spelled, spelled)
    pieces, texts = (["" if x in hidden else x for x in column] for column in (pieces, spelled))
    return Spelling(pieces, texts, spelled)
