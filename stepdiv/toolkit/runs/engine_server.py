"""Generates with an OpenAI-compatible server."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepdiv import Trace, from_completion
from stepdiv.hosts.client import NO_CONNECTION, NO_LOGPROBS, Client, Missing
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling

_NEED_LOGITS = ("exclude", "confidence_k")


class ServerEngine:
    """The run halves a batch to find a bad row, so a batch's results are kept for its halves."""

    model = tokenizer = None

    def __init__(self, config: RunConfig) -> None:
        self._config, self._client = config, Client(config.base_url, retries=config.retries)
        self._results: dict[str, Trace | Exception] = {}
        self._fatal: OSError | None = None
        self._extra_body = dict(config.arguments)
        if config.template:
            self._extra_body["chat_template_kwargs"] = config.template
        plugin = self._client.get("stepdiv")
        self._exact = isinstance(plugin, dict) and "settings" in plugin
        self.dtype = "exact traces" if self._exact else "log-probabilities"
        if self._exact:
            self._extra_body["stepdiv"] = True
        for name in ("steps", *_NEED_LOGITS):
            asked = config.tracking.get(name)
            asked = list(asked) if isinstance(asked, tuple) else asked
            if self._exact and asked not in (None, 0, "line", plugin["settings"].get(name)):
                raise ValueError(f"the server decides {name}; give that option to `stepdiv serve`")
            if asked and name in _NEED_LOGITS and not self._exact:
                raise ValueError(
                    f"--{name.replace('_', '-')} needs a server started by `stepdiv serve`"
                )

    def generate(
        self, prompts: Sequence[Any], sampling: Sampling, seeds: Sequence[int]
    ) -> list[Trace]:
        requests = {repr(pair): pair for pair in zip(prompts, seeds, strict=True)}
        if new := [key for key in requests if key not in self._results]:
            if self._fatal:
                raise self._fatal
            pool = ThreadPoolExecutor(self._config.concurrency)
            try:
                found = list(pool.map(lambda key: self._one(*requests[key], sampling), new))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            # What was paid for is saved first, and the next batch stops the run.
            if self._fatal and not any(isinstance(each, Trace) for each in found):
                raise self._fatal
            self._results = dict(zip(new, found, strict=True))
        results = [self._results[key] for key in requests]
        if fault := next((each for each in results if isinstance(each, Exception)), None):
            raise ValueError(str(fault))
        return [each for each in results if isinstance(each, Trace)]

    def _one(self, messages: Any, seed: int, sampling: Sampling) -> Trace | Exception:
        config, temperature = self._config, sampling.temperature if sampling.do_sample else 0
        options = {
            "max_tokens": sampling.max_new_tokens,
            "temperature": temperature,
            "seed": seed >> 1,
        }
        options |= {"top_p": sampling.top_p, "top_k": sampling.top_k}
        if not self._exact:
            options |= {"logprobs": True, "top_logprobs": config.top_logprobs or None}
        asked = {name: value for name, value in options.items() if value is not None}
        try:
            reply = self._fatal or self._client.chat(
                config.model, messages, asked, self._extra_body
            )
        except ValueError as error:
            reply = self._fatal = OSError(str(error))
        if reply in (NO_CONNECTION, NO_LOGPROBS):
            reply = self._fatal = OSError(f"{reply.reason}; the same command goes on from here")
        if isinstance(reply, Missing | OSError):
            return ValueError(reply.reason) if isinstance(reply, Missing) else reply
        tracking = {name: config.tracking[name] for name in ("steps", "token_classes", "thinking")}
        sent = self._client.adapted(asked) | self._extra_body
        try:
            return from_completion(reply, prompt=messages, request=sent, **tracking)[0]
        except ValueError as error:
            first = (reply.get("choices") or [{}])[0]
            if (first.get("message") or {}).get("content") and not first.get("logprobs"):
                self._fatal = OSError(NO_LOGPROBS.reason)
            return error


def load(config: RunConfig) -> ServerEngine:
    return ServerEngine(config)
