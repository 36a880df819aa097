"""
Tells a prompt that a server refuses from an option that it refuses, by experiment.

One status can mean either, and the words differ from server to server and may quote the prompt.
So a refused request is followed by a control: the same options around a harmless prompt. If that
is refused too, the options are added to a bare request one at a time.
"""

import bisect
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from stepdiv.hosts.client import Client, Failure, Json, Reader, Result
from stepdiv.hosts.replies import Choice, read_choices

CONTROL = "Reply with the word OK."

_SHORT = 64  # tokens
_DISPENSABLE = ("temperature", "top_p", "top_k", "seed")
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


class OptionRefused(ValueError):
    """The server takes no request with this option. `most` is the highest value that it takes."""

    def __init__(self, option: str, refusal: Failure, most: int | None = None) -> None:
        super().__init__(f"no request with this {option} is answered: {refusal.reason}")
        self.option, self.refusal, self.most = option, refusal, most


def with_first_choice(reply: Json, request: Json) -> tuple[Json, Choice]:
    """The reader that needs only a reply that did not fail."""
    choice, *_ = read_choices(reply).values()
    return reply, choice


class ServedModel:
    """
    Asks one model. What the server is shown to refuse, as reasoning models do, later requests go
    without: a sampling option, with a warning, and alternatives down to `fewest_logprobs`.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        extra_body: Mapping[str, Any],
        system: str | None = None,
        fewest_logprobs: int = 1,
    ) -> None:
        self._client, self._name, self._extra_body = client, name, dict(extra_body)
        self._system = [{"role": "system", "content": system}] if system else []
        self._fewest_logprobs, self._most_logprobs = fewest_logprobs, 20
        # OpenAI's reasoning models know only the newer name, and some servers only the older.
        hosted = client.origin.endswith(("openai.com:443", "azure.com:443"))
        self._limit_name = "max_completion_tokens" if hosted else "max_tokens"
        self._dropped: set[str] = set()
        self._lock = threading.Lock()
        self._error: ValueError | None = None

    def ask(
        self, messages: Sequence[Mapping[str, Any]], options: Json, read: Reader[Result]
    ) -> Result | Failure:
        """A failure is this prompt's, or an outage. What would fail with any prompt raises."""
        earlier_error = self._error
        while True:
            body = self._body(options)
            result = self._client.chat(body | {"messages": messages}, read)
            if not isinstance(result, Failure) or result.kind == "outage":
                return result
            with self._lock:
                if self._error and self._error is not earlier_error:
                    raise self._error
                try:
                    if body == self._body(options) and result.is_like(self.control(options, read)):
                        self._adapt(options, result)
                except ValueError as error:
                    self._error = error
                    raise
                if body == self._body(options):
                    return result

    def control(self, options: Json, read: Reader[Result]) -> Result | Failure:
        messages = [*self._system, {"role": "user", "content": CONTROL}]
        return self._client.chat(self._body(options) | {"messages": messages}, read)

    def _body(self, options: Json) -> Json:
        sent = {name: x for name, x in options.items() if name not in self._dropped}
        sent[self._limit_name] = sent.pop("max_tokens")
        if "top_logprobs" in sent:
            sent["top_logprobs"] = min(sent["top_logprobs"], self._most_logprobs)
        return {"model": self._name} | sent | self._extra_body

    def _refusal(self, fields: Json, system: bool = False) -> Failure | None:
        messages = [*(self._system if system else []), {"role": "user", "content": CONTROL}]
        body = {"model": self._name, "messages": messages} | fields
        result = self._client.chat(body, with_first_choice)
        if isinstance(result, Failure) and result.kind == "outage":
            raise ValueError(f"no request is answered: {result.reason}")
        return result if isinstance(result, Failure) and result.kind == "refusal" else None

    def _adapt(self, options: Json, failure: Failure) -> None:
        """Finds what the server refuses whatever the prompt, and does without it or raises."""
        if failure.kind == "unusable":
            raise ValueError(f"even a plain prompt gets no usable reply: {failure.reason}")
        limit_name, extra = self._accepted_limit_name(), self._extra_body
        accepted, dropped = {limit_name: _SHORT}, {}
        if self._system and (refusal := self._refusal(accepted | extra, system=True)):
            raise OptionRefused("system message", refusal)
        for name in (x for x in (*_DISPENSABLE, "logprobs") if x in options.keys() - self._dropped):
            if not (refusal := self._refusal(accepted | {name: options[name]} | extra)):
                accepted[name] = options[name]
            elif name in _DISPENSABLE:
                dropped[name] = refusal
            # Some servers take logprobs only beside top_logprobs.
            elif self._refusal(accepted | {name: True, "top_logprobs": 1} | extra):
                raise OptionRefused(name, refusal)
            else:
                accepted |= {name: True, "top_logprobs": 1}
        most = self._most_logprobs
        if "top_logprobs" in options:
            most = self._accepted_alternatives(accepted, min(options["top_logprobs"], most))
        if refusal := self._refusal(accepted | {limit_name: options["max_tokens"]} | extra):
            raise OptionRefused("limit of tokens", refusal)
        self._limit_name, self._most_logprobs = limit_name, most
        self._dropped |= dropped.keys()
        for name, refusal in dropped.items():
            warnings.warn(
                f"the server refuses {name}={options[name]}, so it uses its own: {refusal.reason}",
                stacklevel=1,
            )

    def _accepted_limit_name(self) -> str:
        """The name under which the barest request is answered."""
        names, extra = (self._limit_name, _OTHER_NAME[self._limit_name]), self._extra_body
        if not (refusal := self._refusal({names[0]: _SHORT} | extra)):
            return names[0]
        if not self._refusal({names[1]: _SHORT} | extra):
            return names[1]
        if extra and not self._refusal({}):
            raise OptionRefused("extra field", refusal)
        message = f"no request for the model {self._name!r} is answered: {refusal.reason}"
        if refusal.status in (404, 405):
            message += "; check the model's name, and the address, which usually ends in /v1"
        raise ValueError(message)

    def _accepted_alternatives(self, accepted: Json, wanted: int) -> int:
        def refusal_of(count: int) -> Failure | None:
            return self._refusal(accepted | {"top_logprobs": count} | self._extra_body)

        if not (refusal := refusal_of(wanted)):
            return self._most_logprobs
        most = bisect.bisect_left(range(1, wanted), True, key=lambda n: bool(refusal_of(n)))
        if most < self._fewest_logprobs:
            raise OptionRefused("top_logprobs", refusal, most)
        return most
