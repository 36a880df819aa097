"""A model behind an OpenAI-compatible server."""

import base64
import io
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.ops import whole_number
from stepdiv.toolkit.models.case import assistant, user
from stepdiv.toolkit.models.language_model import LanguageModel, Missing, Prompt, Results

_GO_ON = "Go on from there to the final answer."
_NOT_A_COMPLETION = Missing("the server's reply is not a chat completion")
# With these no request can succeed, so there is no sense in sending the rest.
_FATAL = {
    401: "the server does not accept the API key; set OPENAI_API_KEY",
    403: "the API key may not use this model",
    404: "the server has no such model or path; its address usually ends in /v1",
}


def _image_part(image: Any) -> dict[str, Any]:
    image.convert("RGB").save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    messages = [dict(message) for message in prompt.messages]
    if prompt.images:
        first = next((m for m in messages if m["role"] == "user"), messages[0])
        text = {"type": "text", "text": first["content"]}
        first["content"] = [*map(_image_part, prompt.images), text]
    if prompt.prefill:
        messages += [dict(assistant(prompt.prefill)), dict(user(_GO_ON))]
    return messages


def _text(choice: Any) -> str | Missing:
    text = choice.message.content or ""
    if choice.finish_reason == "length":
        text = re.sub(r"\d[\d.,]*\Z", "", text)  # "9" may have been on its way to "95"
    return text if text.strip() else Missing("the reply is empty")


def _shares(choice: Any, choices: list[str]) -> list[float] | Missing:
    """From the likeliest first tokens. One counts for the choice that it is, or alone begins."""
    if not (choice.logprobs and choice.logprobs.content):
        return Missing("the server returns no log-probabilities")
    totals, names = np.zeros(len(choices)), [each.casefold() for each in choices]
    for entry in choice.logprobs.content[0].top_logprobs:
        word = entry.token.strip(' \n*("[').casefold()
        fitting = [word] if word in names else [x for x in names if word and x.startswith(word)]
        if len(fitting) == 1:
            totals[names.index(fitting[0])] += np.exp(entry.logprob)
    # With less, the choices may be among the tokens that the server leaves out.
    if not 0.5 <= totals.sum() < np.inf:
        return Missing("the reply is unlikely to begin with one of the choices")
    return (totals / totals.sum()).tolist()


class Endpoint(LanguageModel):
    """
    A model behind an OpenAI-compatible server, reached through the official client.

    A request that fails after its retries gives `Missing`. A refused key or an unknown model
    raises. Either way the finished replies are kept, and only the others are asked again.

    Args:
        model: Its name on the server.
        base_url: Such as "http://localhost:8000/v1". By default the client's own.
        api_key: By default OPENAI_API_KEY. It goes to the client and nowhere else.
        timeout: In seconds, for each try.
        retries: After a timeout, a rate limit or a server's error, with growing pauses.
        workers: How many requests are open at once.
        cache: A file that keeps every reply. Without it they are kept in memory.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 120.0,
        retries: int = 3,
        workers: int = 4,
        cache: str | os.PathLike[str] | None = None,
    ) -> None:
        self._openai = optional("openai", "judge")
        key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
        if not key.isascii() or not key.isprintable():
            raise ValueError("the API key holds a character that no key has; copy it again")
        if not (key or base_url or os.environ.get("OPENAI_BASE_URL")):
            raise ValueError("set OPENAI_API_KEY, or give the address of a server that needs none")
        if base_url and not base_url.startswith(("http://", "https://")):
            raise ValueError("the server's address must begin with http:// or https://")
        self._client = self._openai.OpenAI(
            base_url=base_url,
            api_key=key or "none",
            timeout=timeout,
            max_retries=whole_number(retries, "retries"),
        )
        self._workers = whole_number(workers, "workers", least=1)
        # OpenAI's reasoning models know only the newer name, and some servers only the older.
        hosted = self._client.base_url.host.endswith(("openai.com", "azure.com"))
        self._length = "max_completion_tokens" if hosted else "max_tokens"
        super().__init__(model, [model, str(self._client.base_url)], cache or ":memory:")

    def _choose(self, prompts: list[Prompt], choices: list[str]) -> Results:
        options = {self._length: 1, "temperature": 1.0, "logprobs": True, "top_logprobs": 20}
        return self._each(prompts, options, lambda choice: _shares(choice, choices))

    def _write(self, prompts: list[Prompt], max_new_tokens: int, temperature: float) -> Results:
        return self._each(
            prompts, {self._length: max_new_tokens, "temperature": temperature}, _text
        )

    def _each(
        self, prompts: list[Prompt], options: dict[str, Any], read: Callable[[Any], Any]
    ) -> Results:
        pool, refusal = ThreadPoolExecutor(self._workers), None
        try:
            places = {pool.submit(self._one, p, options, read): i for i, p in enumerate(prompts)}
            for future in as_completed(places):
                if future.cancelled():
                    continue
                if (error := future.exception()) is None:
                    yield {places[future]: future.result()}
                elif refusal is None:  # those that are open may still succeed
                    refusal = error
                    for waiting in places:
                        waiting.cancel()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if refusal:
            raise refusal

    def _one(self, prompt: Prompt, options: dict[str, Any], read: Callable[[Any], Any]) -> Any:
        """A server's own words are never passed on, since they may quote the key."""
        messages = _messages(prompt)
        try:
            reply = self._client.chat.completions.create(
                model=self.name, messages=messages, **options
            )
            return read(reply.choices[0])
        except self._openai.APITimeoutError:
            return Missing("the request timed out")
        except self._openai.APIConnectionError:
            return Missing("there is no connection to the server")
        except self._openai.APIStatusError as error:
            status = error.status_code
        except (self._openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            return _NOT_A_COMPLETION
        if status in _FATAL:
            raise ValueError(f"{_FATAL[status]} (HTTP {status}, model {self.name!r})")
        what = "the rate limit was reached" if status == 429 else "the server refused the request"
        return Missing(f"{what} (HTTP {status})")
