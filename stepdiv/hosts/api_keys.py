"""Keeps the keys of a request out of what is stored or shown."""

import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import urlsplit

HIDDEN = "[hidden]"

_CREDENTIAL = re.compile(
    r"(?:(?:^|[\W_]|api|access|secret)keys?|(?<!bos_)(?<!eos_)(?<!pad_)(?<!stop_)token|secret"
    r"|password|bearer|auth|authorization|credentials?|cookies?|headers?)$",
    re.IGNORECASE,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*@|\?.*")
_TELLTALE = 8
"""A word with so many consecutive characters of a key is taken to quote it."""


def _is_credential(name: object, value: object) -> bool:
    return not isinstance(value, bool | None) and bool(_CREDENTIAL.search(str(name)))


def _is_url(value: str) -> bool:
    return value.startswith(("http://", "https://"))


def _stripped(value: object) -> object:
    if isinstance(value, Mapping):
        return without_keys(value)
    if isinstance(value, list):
        return [*map(_stripped, value)]
    return _URL_CREDENTIALS.sub("", value) if isinstance(value, str) and _is_url(value) else value


def without_keys(arguments: Mapping[str, object]) -> dict[str, object]:
    """Without what is named as a credential, and with no user or query in a URL, at any depth."""
    return {name: _stripped(x) for name, x in arguments.items() if not _is_credential(name, x)}


def keys_in(value: object, is_key: bool = False) -> Iterator[str]:
    """What `without_keys` takes out."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from keys_in(item, is_key or _is_credential(name, item))
    elif isinstance(value, list):
        for item in value:
            yield from keys_in(item, is_key)
    elif is_key:
        yield str(value)
    elif isinstance(value, str) and _is_url(value):
        for credentials in _URL_CREDENTIALS.findall(value):
            yield from re.split(r"[?&][^=&]*=|[?&:@]", credentials)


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
