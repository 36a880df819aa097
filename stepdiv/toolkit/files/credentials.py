"""
Keeps credentials out of what is stored or printed.

No list of names or prefixes is complete, so a value is also hidden for being opaque, and what is
a credential in one field of a line is hidden in all the others.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from stepdiv.core.trace.request_settings import MEDIA
from stepdiv.toolkit.files.fields import structured

HIDDEN = "[hidden]"

_SHORTEST = 8  # characters in a credential that its name alone does not give away
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:auth|authori[sz]ation|authentication|bearer|jwt|pwd|headers|secret_\w*key)(?:_|$)"
    r"|(?:secrets?|passw(?:or)?d|passphrase|credentials?|cookies?)$"
    r"|(?:api|access|private|subscription|licen[cs]e)_?keys?(?:_|$)"
    r"|(?:api|access|refresh|auth|id|session|security)_?token$"
)
_MAYBE_SECRET = re.compile(r"(?:keys?|token|signature|header)(?:_\d+)?$|(?:^|_)(?:sig|pass|pat)$")
_ORDINARY_NAME = re.compile(
    r"(?:answer|sort|cache|group|primary|foreign|row|task|question|problem|data_?set|json|column"
    r"|eos|bos|pad|unk|stop|first|last|next|top|worst|predicted)_?(?:keys?|token|header)$"
)
_NAMES_A_THING = re.compile(
    r"(?:^|_)(?:u?u?ids?|guid|hash|sha\d*|md5|commit|checksum|digest|fingerprint|revision|version"
    rf"|path|file|filename|model|{'|'.join(MEDIA)})$"
)

_URL = re.compile(r"""://[^\s"'<>\\]+""")
_USER = re.compile(r"^://([^/?#]+)@")
_PARAMETER = re.compile(r"(?<=[?&#;])([^=&#;?]{1,100})=([^&#;]+)")
_ISSUED_KEY = re.compile(
    r"\b(?:(?:sk|gsk|hf|xai|pplx|nvapi|r8|gh[pous])[-_]|AIza|AKIA|eyJ|ya29\."
    r"|(?i:bearer) (?=\S{0,60}\d))"
    r"(?=[\w.*-]{0,60}[\dA-Z])[\w*-][\w.*+/=-]{6,}[\w=]",
    re.ASCII,
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=([\w-]{2,60})(?:\\?["'])?(?: ?([:=]) ?|(?<=key) |(?<=token) )(?:\\?["'])?"""
    r"""(?:(?:Bearer|Basic|Token) )?([^\s"'\\,;&(){}\[\]]{1,2000}))"""
)
_NO_VALUE = ("none", "null", "true", "false")
_RUN = re.compile(r"[A-Za-z0-9+/=_-]{16,}")
_RANDOM = re.compile(
    r"(?<![^\W_])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[^\W_]{12}|[0-9a-f]{8}-[0-9a-f]{4}-"
)


@functools.lru_cache(4096)
def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _is_credential(name: str, value: Any) -> bool:
    words = _words(name)
    if _SECRET_NAME.search(words):
        return not (value is None or isinstance(value, bool))
    if _ORDINARY_NAME.search(words) or not _MAYBE_SECRET.search(words):
        return False
    return any(len(text) >= _SHORTEST and " " not in text for text in _strings(value))


def _checksum(text: str) -> str:
    """Values that differed still do, as the addresses of two images must."""
    return f"[hidden {hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}]"


def _without_random(match: re.Match[str]) -> str:
    run = match[0]
    is_random = _RANDOM.search(run) or len(re.findall("[a-z][A-Z]", run)) > max(4, len(run) / 6)
    return _checksum(run) if is_random else run


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return structured(text)
    return text


class Credentials:
    """
    Those of one line of a log.

    Attributes:
        left_out: The names of the fields that `in_fields` has removed.
    """

    def __init__(self, line: Any = None) -> None:
        self._values: set[str] = set()
        self.left_out: set[str] = set()
        self._collect("", line)

    def _collect(self, name: str, value: Any) -> None:
        value = _parsed(value) if isinstance(value, str) else value
        if isinstance(value, dict):
            # Headers also name the model and the request, and a scored token is the model's text.
            for key, inner in value.items() if "logprob" not in value else ():
                is_inside = _is_credential(name, value) and not _NAMES_A_THING.search(
                    _words(str(key))
                )
                self._collect(name if is_inside else str(key), inner)
        elif _is_credential(name, value):
            self._remember(*_strings(value))
        elif isinstance(value, list):
            for inner in value:
                self._collect(name, inner)
        elif isinstance(value, str) and "://" in value:
            self.in_text(value)

    def _remember(self, *texts: str) -> None:
        """Not plain words, such as a header's "application/json", which a prompt may have too."""
        for word in (word for text in texts for word in text.split()):
            if len(word) >= _SHORTEST and re.search(r"\d|.[A-Z]|[-_].*[-_]", word):
                self._values |= {word, unquote(word)}

    def _in_url(self, url: str, every_parameter: bool) -> str:
        def parameter(match: re.Match[str]) -> str:
            name, value = match.groups()
            if _is_credential(name, value):
                self._remember(value)
                return f"{name}={HIDDEN}"
            may_be_one = every_parameter and len(value) >= _SHORTEST and HIDDEN[:-1] not in value
            return f"{name}={_checksum(value)}" if may_be_one else match[0]

        if user := _USER.match(url):
            self._remember(user[1].rpartition(":")[2])
            url = f"://{HIDDEN}@{url[user.end() :]}"
        return _PARAMETER.sub(parameter, url)

    def in_text(self, text: str) -> str:
        """For a prompt, in which only what is surely a credential may change."""
        text = _URL.sub(lambda url: self._in_url(url[0], every_parameter=False), text)
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, HIDDEN)
        return _ISSUED_KEY.sub(HIDDEN, text)

    def in_message(self, text: str, *, keep_random: bool = False) -> str:
        """For any other text, in which all that may be a credential is hidden."""
        for name, sign, value in _ASSIGNMENT.findall(text):
            # With no sign before it, a word may only go on with a sentence: "the api_key expired".
            is_word = value.lower() in _NO_VALUE if sign else value.isalpha()
            if len(value) > 3 and not is_word and _is_credential(name, value):
                text = text.replace(value, HIDDEN)
        text = self.in_text(_URL.sub(lambda url: self._in_url(url[0], every_parameter=True), text))
        return text if keep_random else _RUN.sub(_without_random, text)

    def in_prompt(self, prompt: Any) -> Any:
        """Text, or messages."""
        if isinstance(prompt, dict):
            return {name: self.in_prompt(value) for name, value in prompt.items()}
        if isinstance(prompt, list):
            return list(map(self.in_prompt, prompt))
        return self.in_text(prompt) if isinstance(prompt, str) else prompt

    def in_fields(self, value: Any, name: str = "") -> Any:
        """A copy without the fields that are credentials, and with those in the others hidden."""
        if isinstance(value, dict):
            secret = {key for key, inner in value.items() if _is_credential(str(key), inner)}
            if "logprob" in value:
                secret.discard("token")
            if _is_credential(str(value.get("name")), value.get("value")):  # as HAR lists them
                secret.add("value")
            self.left_out |= {self.in_text(str(key)) for key in secret}
            return {
                self.in_text(str(key)): self.in_fields(inner, str(key))
                for key, inner in value.items()
                if key not in secret
            }
        if isinstance(value, list | tuple):  # in which a name may stand before its value
            return [
                HIDDEN
                if isinstance(before, str) and " " not in before and _is_credential(before, inner)
                else self.in_fields(inner, name)
                for before, inner in zip([None, *value], value, strict=False)
            ]
        if not isinstance(value, str):
            return value
        if (parsed := _parsed(value)) is not value:
            cleaned = self.in_fields(parsed, name)
            return value if cleaned == parsed else json.dumps(cleaned, default=str)
        is_name = _NAMES_A_THING.search(_words(name)) or _ORDINARY_NAME.search(_words(name))
        return self.in_message(value, keep_random=bool(is_name))
