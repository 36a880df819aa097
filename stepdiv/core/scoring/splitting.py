"""Steps by a function or a pattern, which need the whole text and so cannot follow generation."""

import dis
import functools
import inspect
import re
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.scoring.tree_attention import shared_length
from stepdiv.core.tracking.rules import Span, bytewise, starts_character
from stepdiv.core.tracking.vocabulary import token_texts, vocabulary_of

Splitter = Callable[[str], Iterable[str]] | re.Pattern[str]

_LETTER, _VISIBLE, _LINE_END = map(re.compile, (r"[^\W_]", r"\S", r"\n"))


def split_steps(text: str, pattern: re.Pattern[str] = _LINE_END) -> list[str]:
    """
    A match with a letter or digit, such as "Step 2", starts a step, and any other ends one.

    As in the tracker, whitespace stays with the step before it, and every step has a letter or
    digit. The default gives the steps of `steps="line"`.
    """
    starts = [0]
    for match in pattern.finditer(text):
        at = match.start() if _LETTER.search(match[0]) else match.end()
        if _LETTER.search(text, starts[-1], at) and _LETTER.search(text, at):
            starts.append(next(_VISIBLE.finditer(text, at)).start())
    return [text[start:end] for start, end in pairwise([*starts, len(text)])]


def _pieces(splitter: Splitter, text: str) -> list[str]:
    if isinstance(splitter, re.Pattern):
        return split_steps(text, splitter)
    result = splitter(text)
    pieces = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else None
    if pieces is None or not all(isinstance(piece, str) for piece in pieces):
        raise TypeError(f"steps must return a list of strings, got {pieces or result!r:.80}")
    if (joined := "".join(pieces)) != text:
        at = shared_length([joined, text])
        raise ValueError(
            f"steps must return strings that join to the text, delimiters and all; at character "
            f"{at} the text has {text[at : at + 20]!r} and they have {joined[at : at + 20]!r}"
        )
    return pieces


def step_starts(splitter: Splitter, tokenizer: Any, text: Tokenized, excluded: Span) -> list[int]:
    """The tokens at which steps start, after the first. A piece with no chosen token makes none."""
    vocabulary, ids = vocabulary_of(tokenizer), text.response
    texts = token_texts(tokenizer, vocabulary, ids)
    pieces = [piece for piece in _pieces(splitter, "".join(texts)) if piece]
    # A piece starts at the token that holds the first byte of its first character.
    holders = np.cumsum([*map(len, texts)]).searchsorted(
        np.cumsum([*map(len, pieces[:-1])]), "right"
    )
    whole = np.array(
        [0, *(at for at, i in enumerate(ids) if starts_character(vocabulary.piece(i)))]
    )
    firsts = np.union1d(whole[whole.searchsorted(holders, "right") - 1], text.turns)
    chosen = text.chosen.copy()
    if excluded.markers:
        spelled, state = dict(enumerate(vocabulary.with_special_tokens())), excluded.start
        for at, token in enumerate(ids):
            chosen[at] &= not state[0]
            state = excluded.move(state, bytewise(spelled.get(token, "")))
    counted = np.flatnonzero(chosen)
    return counted[1:][np.diff(firsts.searchsorted(counted, "right")) > 0].tolist()


def _global_names(code: types.CodeType) -> Iterator[str]:
    """`inspect.getclosurevars` takes attributes for globals, and skips comprehensions."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _global_names(instruction.argval)


def _definition(value: Any, depth: int = 3) -> Any:
    """A function's code and the values that it refers to, with no address in memory."""
    match value:
        case str() | bytes() | int() | float() | None:
            return value
        case re.Pattern():
            return value.pattern, value.flags
        case list() | tuple():
            return [_definition(item, depth) for item in value]
        case set() | frozenset():
            return sorted(repr(_definition(item, depth)) for item in value)
        case types.CodeType():
            parts: list[Any] = [value.co_code, value.co_names, value.co_consts]
        case types.FunctionType() if depth:
            named = {name: value.__globals__.get(name) for name in _global_names(value.__code__)}
            named |= {**inspect.getclosurevars(value).nonlocals, **(value.__kwdefaults__ or {})}
            parts = [value.__code__, value.__defaults__, sorted(named.items())]
        case functools.partial():
            parts = [value.func, value.args, sorted(value.keywords.items())]
        case types.MethodType() | types.BuiltinMethodType():
            parts = [value.__name__, getattr(value, "__func__", None), value.__self__]
        case _ if depth and not isinstance(value, type | types.ModuleType):
            parts = [type(value).__name__, sorted(getattr(value, "__dict__", {}).items())]
        case _:
            return getattr(value, "__name__", None)
    return _definition(parts, max(depth - 1, 0))


def setting_of(splitter: Splitter) -> str:
    """For `settings["steps"]`: text that differs between rules, even two lambdas."""
    if isinstance(splitter, re.Pattern):
        flags = re.RegexFlag(splitter.flags) & ~re.UNICODE
        return f"pattern {splitter.pattern}" + (f" with {flags.name}" if flags else "")
    name = getattr(splitter, "__name__", type(splitter).__name__)
    return f"function {name} {zlib.crc32(ascii(_definition(splitter)).encode()):08x}"
