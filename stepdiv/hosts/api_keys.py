"""Finds the keys that a request carries, so that a server's words can be shown without them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

HIDDEN = "[hidden]"

_MAY_NAME_A_KEY = re.compile(r"key|token\b|secret|passw|bearer|auth|credential|cookie|header", re.I)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@|\?.*")
_TELLTALE = 8
"""A word with so many consecutive characters of a key is taken to quote it."""


def keys_in(value: object, is_key: bool = False) -> Iterator[str]:
    """The texts, at any depth, that follow a name like a key's, or are a URL's login or query."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from keys_in(item, is_key or bool(_MAY_NAME_A_KEY.search(str(name))))
    elif isinstance(value, list):
        for item in value:
            yield from keys_in(item, is_key)
    elif is_key:
        yield str(value)
    elif isinstance(value, str) and value.lower().startswith(("http://", "https://")):
        for credentials in _URL_CREDENTIALS.findall(value):
            yield from re.split(r"[?&][^=&]*=|[?&:@]", credentials)
    elif isinstance(value, str) and (name := _MAY_NAME_A_KEY.search(value)):
        yield from re.findall(rf"[\w.+/-]{{{_TELLTALE},}}", value[name.end() :])


def hide_keys(text: str, keys: Iterable[str]) -> str:
    """A server may quote a key whole, cut short, or with its middle starred out."""
    parts = []
    for key in " ".join(keys).split():
        if len(key) < _TELLTALE:
            parts.append(rf"(?<!\w){re.escape(key)}(?!\w)")
        parts += [re.escape(key[i : i + _TELLTALE]) for i in range(len(key) - _TELLTALE + 1)]
    if not parts:
        return text
    quoting = re.compile("|".join(parts))
    return re.sub(r"\S+", lambda word: HIDDEN if quoting.search(word[0]) else word[0], text)


def origin_of(url: str) -> str:
    """What tells one server from another: its scheme, host and port."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and url.isprintable():
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            return f"{parts.scheme}://{parts.hostname}:{port}"
    except ValueError:
        pass  # its message quotes the address
    raise ValueError(
        "the server's address must be like http://HOST:PORT/v1 or https://HOST/v1, with any "
        "/, ? or # of a password percent-encoded"
    )
