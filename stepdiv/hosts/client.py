"""The one HTTP client, for OpenAI-compatible servers."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepdiv._extras import optional
from stepdiv.core.ops import whole_number


@dataclass(frozen=True)
class Missing:
    """Stands where a model gave no usable result."""

    reason: str


NOT_A_COMPLETION = Missing("the server's reply is not a chat completion")
NO_CONNECTION = Missing("there is no connection to the server")
NO_LOGPROBS = Missing("the server returns no log-probabilities")
# With these no request can succeed, so there is no sense in sending the rest.
_FATAL = {
    401: "the server does not accept the API key; set OPENAI_API_KEY",
    403: "the API key may not use this model",
    404: "the server has no such model or path; its address usually ends in /v1",
}
_OPTIONS = ("top_logprobs", "max_tokens", "temperature", "top_p", "top_k", "seed", "logprobs")


def _out_of_quota(response: Any) -> bool:
    return response.status_code == 429 and b"insufficient_quota" in response.read()


def _never_retry_quota(response: Any) -> None:
    if _out_of_quota(response):
        response.headers["x-should-retry"] = "false"


class Client:
    """
    Sends chat requests, with the official client's retries. It learns which options the server
    refuses, as reasoning models do, and sends later requests without them.

    A server's own words are never passed on, since they may quote the key.
    """

    def __init__(
        self,
        base_url: str | None,
        api_key: str | None = None,
        timeout: float = 600,
        retries: int = 3,
    ) -> None:
        self._openai = openai = optional("openai", "judge")
        key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not key.isascii() or not key.isprintable():
            raise ValueError("the API key holds a character that no key has; copy it again")
        if not (key or base_url or os.environ.get("OPENAI_BASE_URL")):
            raise ValueError("set OPENAI_API_KEY, or give the address of a server that needs none")
        if base_url and not base_url.startswith(("http://", "https://")):
            raise ValueError("the server's address must begin with http:// or https://")
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=key or "none",
            timeout=timeout,
            max_retries=whole_number(retries, "retries"),
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_never_retry_quota]}),
        )
        self.base_url = str(self._client.base_url)
        # OpenAI's reasoning models know only the newer name, and some servers only the older.
        hosted = self._client.base_url.host.endswith(("openai.com", "azure.com"))
        self._refused = {"max_tokens"} if hosted else set[str]()
        self._most_logprobs = 20

    def get(self, path: str) -> Any:
        """The JSON at a path under the base URL, or None if the server gives none."""
        try:
            return self._client.get(path, cast_to=object, options={"max_retries": 0})
        except (self._openai.APIError, ValueError):
            return None

    def chat(
        self,
        model: str,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        extra_body: Mapping[str, Any],
    ) -> Any:
        """The reply as a dict, or `Missing`. What no later request could survive raises."""
        while True:
            body = {"model": model, "messages": messages, **self.adapted(options), **extra_body}
            if options.get("logprobs") and "logprobs" not in body:
                return NO_LOGPROBS
            try:
                reply = self._client.post("chat/completions", body=body, cast_to=object)
                return reply if isinstance(reply, dict) else NOT_A_COMPLETION
            except self._openai.APITimeoutError:
                return Missing("the request timed out")
            except self._openai.APIConnectionError:
                return NO_CONNECTION
            except self._openai.APIStatusError as error:
                status, broke = error.status_code, _out_of_quota(error.response)
                sent = {name: x for name, x in body.items() if name not in extra_body}
                if status in (400, 422) and self._learn(error.param, error.response.text, sent):
                    continue
            except (self._openai.APIError, ValueError):
                return NOT_A_COMPLETION
            if broke or status in _FATAL:
                why = "the account's quota is used up" if broke else _FATAL[status]
                raise ValueError(f"{why} (HTTP {status}, model {model!r})")
            what = (
                "the rate limit was reached" if status == 429 else "the server refused the request"
            )
            return Missing(f"{what} (HTTP {status})")

    def adapted(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options as they are sent."""
        body = {name: x for name, x in options.items() if name not in self._refused}
        if "max_tokens" in options and "max_tokens" in self._refused:
            body["max_completion_tokens"] = options["max_tokens"]
        if "top_logprobs" in body:
            body["top_logprobs"] = min(body["top_logprobs"], self._most_logprobs)
        return body

    def _learn(self, param: str | None, message: str, sent: Mapping[str, Any]) -> bool:
        """Whether the refusal names an option that the next request can do without."""
        named = [x for x in _OPTIONS if x in sent and re.search(rf"\b{x}\b", param or message)]
        if "max_tokens" in named and "max_completion_tokens" not in message:
            return False  # the request is too long, and another name would not help
        if not named:
            return False
        name, asked = named[0], sent.get("top_logprobs", 0)
        limits = re.findall(
            r"(?:equal to|<=|at most|and|allowed:|maximum(?: is| of)?) `?(\d+)", message
        )
        lower = [int(x) for x in limits if 0 < int(x) < asked]
        if name.endswith("logprobs") and (lower or (name == "top_logprobs" and asked > 5)):
            self._most_logprobs = min(self._most_logprobs, max(lower, default=5))
        elif name not in self._refused:
            self._refused.add(name)
            if name in ("temperature", "top_p", "top_k"):
                warnings.warn(
                    f"the server refuses {name}={sent[name]}, so it uses its own", stacklevel=1
                )
        return True
