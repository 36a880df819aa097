"""The one HTTP client, for OpenAI-compatible servers."""

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import sleep
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from stepdiv._extras import optional
from stepdiv.core.ops import whole_number
from stepdiv.hosts.api_keys import hide_keys, keys_in, origin_of
from stepdiv.hosts.failures import ServerFailure

Json = dict[str, Any]
Result = TypeVar("Result")
Reader = Callable[[Json, Json], Result]
"""From a reply and its request. It raises ValueError if it cannot use the reply."""


@dataclass(frozen=True)
class Missing:
    """Stands where a model gave no usable result."""

    reason: str


@dataclass(frozen=True)
class Failure(Missing):
    """An outage is the server's fault. A refusal or an unusable reply may be one prompt's."""

    kind: Literal["outage", "refusal", "unusable"]
    status: int | None = None

    def is_like(self, other: object) -> bool:
        return isinstance(other, Failure) and (other.kind, other.status) == (self.kind, self.status)


_NOT_A_COMPLETION = Failure("the server's reply is not a chat completion", "outage", 200)
_SPENT_QUOTA = {
    *("insufficient_quota", "billing_hard_limit_reached", "billing_not_active"),  # OpenAI
    *("budget_exceeded", "exceeded_current_quota_error"),  # LiteLLM, Moonshot
}
_REFUSED_PROMPT = {"content_filter", "context_length_exceeded", "invalid_prompt"}
_PASSING = (408, 409, 429)
_OF_ANY_REPLY = ("id", "object", "created", "model", "usage", "system_fingerprint")


def environment_key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def server_at(base_url: str | None) -> str:
    """The origin that a client with this address sends to."""
    return origin_of(base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")


def _error_in(response: Any) -> Mapping[str, Any]:
    response.read()
    try:
        body = response.json()
    except ValueError:
        body = response.text
    if body and isinstance(body, list):  # as Gemini sends it
        body = body[0]
    if isinstance(body, Mapping):
        body = body.get("error") or body
    return body if isinstance(body, Mapping) else {"message": body}


def _codes(error: Mapping[str, Any]) -> set[str]:
    return {str(error.get("code")), str(error.get("type"))}


def _words(error: Mapping[str, Any]) -> str:
    words = error.get("message") or error.get("detail") or (error if any(error.values()) else "")
    metadata = error.get("metadata")  # where OpenRouter passes on its provider's words
    return f"{words} {metadata.get('raw', '')}" if isinstance(metadata, Mapping) else str(words)


def _without_a_choice(reply: Json) -> str:
    """Each server has a field of its own for the cause."""
    said = {name: x for name, x in reply.items() if x and name not in _OF_ANY_REPLY}
    words = f"; the server says: {json.dumps(said, ensure_ascii=False)}" if said else ""
    return f"the reply has no choice{words}"


def _never_retry_quota(response: Any) -> None:
    if response.is_error and _codes(_error_in(response)) & _SPENT_QUOTA:
        response.headers["x-should-retry"] = "false"


class Client:
    """
    Sends requests with the official client's retries, and sorts their failures by status and error
    code. A failure has the server's own words, less any key that they quote.
    """

    def __init__(
        self, base_url: str | None, api_key: str, timeout: float = 600, retries: int = 3
    ) -> None:
        self._openai = openai = optional("openai", "judge")
        base_url, key = base_url or os.environ.get("OPENAI_BASE_URL"), api_key.strip()
        if not key.isascii() or not key.isprintable():
            raise ValueError("the API key holds a character that no key has; copy it again")
        if not (key or base_url):
            raise ValueError(
                "set OPENAI_API_KEY, or give the address of a server that needs none; an Endpoint "
                "beside another server's needs api_key="
            )
        self.origin = server_at(base_url)
        url, headers = urlsplit(base_url or ""), {}
        login, _, host = url.netloc.rpartition("@")
        keys = [key, *keys_in(base_url)]
        if login:  # in a header, since the HTTP library logs each address
            password = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
            keys.append(encoded := base64.b64encode(password.encode()).decode())
            headers["Authorization"] = f"Basic {encoded}"
        self._keys, self._retries = [*keys, *map(unquote, keys)], whole_number(retries, "retries")
        self._client = openai.OpenAI(
            base_url=url._replace(netloc=host, query="").geturl() or None,
            api_key=key or "none",
            default_headers=headers,
            default_query=dict(parse_qsl(url.query, keep_blank_values=True)),
            timeout=timeout,
            max_retries=self._retries,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_never_retry_quota]}),
        )
        self._login, self._query = login, url.query

    def address(self) -> str:
        """The base URL in its normal form. It may hold a key, so it is only ever hashed."""
        url = str(self._client.base_url)
        if self._login:
            url = str(type(self._client.base_url)(url.replace("://", f"://{self._login}@", 1)))
        return f"{url}?{self._query}" if self._query else url

    def get(self, path: str) -> object:
        """The JSON at a path under the base URL, None if there is none, or a `Failure`."""
        try:
            return self._client.get(path, cast_to=object, options={"max_retries": 0, "timeout": 30})
        except (self._openai.APIError, ValueError) as error:
            status = getattr(error, "status_code", None)
            if status in (401, 429, 502, 503, 504):
                return Failure(f"the server failed (HTTP {status})", "outage", status)
            return self._lost(error) if isinstance(error, self._openai.APIConnectionError) else None

    def chat(self, body: Json, read: Reader[Result]) -> Result | Failure:
        """What no later request could survive, a refused key or a spent quota, raises."""
        for tries in range(self._retries + 1):
            reply = self._post(body)
            if isinstance(reply, Failure):
                return reply
            try:
                return read(reply, body)
            except ServerFailure as error:  # which the official client takes for a success
                code, words = str(error.code), self._shown(str(error), body)
            except (TypeError, ValueError) as error:
                if reply.get("choices"):
                    return Failure(self._shown(str(error), body), "unusable")
                code, words = "", self._shown(_without_a_choice(reply), body)
            status = int(code) if code.isdecimal() else 200
            failure = self._sorted(status, {code}, f"HTTP 200: {words}")
            if failure.kind != "outage" or tries == self._retries:
                break
            sleep(min(0.5 * 2**tries, 8))  # the official client's pauses
        return failure

    def _post(self, body: Json) -> Json | Failure:
        try:
            reply = self._client.post("chat/completions", body=body, cast_to=object)
        except self._openai.APIConnectionError as error:
            return self._lost(error)
        except self._openai.APIStatusError as error:
            status, said = error.status_code, _error_in(error.response)
        except UnicodeEncodeError as error:
            return Failure(f"the request cannot be sent as UTF-8 ({error.reason})", "unusable")
        except (self._openai.APIError, ValueError):
            return _NOT_A_COMPLETION
        else:
            return reply if isinstance(reply, dict) else _NOT_A_COMPLETION
        # Past the handler, so that no error is chained to one that quotes the key.
        words = self._shown(_words(said), body)
        return self._sorted(status, _codes(said), f"HTTP {status}: {words}".removesuffix(": "))

    def _lost(self, error: Exception) -> Failure:
        if isinstance(error, self._openai.APITimeoutError):
            return Failure("the request timed out", "outage", 408)
        return Failure("there is no connection to the server", "outage")

    def _shown(self, words: str, body: Json) -> str:
        fields = {name: x for name, x in body.items() if name != "messages"}
        words = hide_keys(" ".join(words.split()), [*self._keys, *keys_in(fields)])
        return words if len(words) <= 400 else f"{words[:400]} …"

    def _sorted(self, status: int, codes: set[str], said: str) -> Failure:
        if status == 402 or codes & _SPENT_QUOTA:
            raise ValueError(f"the account's quota is used up ({said})")
        if status == 401 and any(self._keys):
            raise ValueError(f"the server does not accept the API key ({said})")
        if status == 401:
            raise ValueError(
                f"the server needs an API key ({said}); set OPENAI_API_KEY. That goes to one "
                "server only, so a second takes JUDGE_API_KEY (--judge-url) or api_key= (Endpoint)"
            )
        if codes & _REFUSED_PROMPT or (400 <= status < 500 and status not in _PASSING):
            return Failure(f"the server refused the request ({said})", "refusal", status)
        what = "the rate limit was reached" if status == 429 else "the server failed"
        return Failure(f"{what} ({said})", "outage", status)
