"""Generates with an OpenAI-compatible server."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stepdiv import Trace, from_completion
from stepdiv.hosts import ServerFailure
from stepdiv.hosts.client import Client, Failure, Json, environment_key
from stepdiv.hosts.request_pool import as_finished
from stepdiv.hosts.served_model import CONTROL, OptionRefused, ServedModel, with_first_choice
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling

_NEED_LOGITS = ("exclude", "confidence_k")
_ROUNDS_OF_OUTAGE = 4
"""So many rounds of requests may fail in a row before the server is checked."""

_ADVICE = {
    "logprobs": "a trace needs logprobs, even with --top-logprobs 0, so turn them on at the "
    "server or choose another --model",
    "limit of tokens": "set another --max-new-tokens",
    "system message": "leave out --system, or give its text as --instruction",
    "extra field": "check each --engine-arg and --template-arg",
}


def _stopped(error: ValueError) -> OSError:
    if isinstance(error, OptionRefused):
        return OSError(f"{error}; {_ADVICE.get(error.option, f'set --top-logprobs {error.most}')}")
    return OSError(str(error))


class ServerEngine:
    """Its requests succeed or fail one by one, so it gives their results as they come."""

    model = tokenizer = None

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._client = Client(config.base_url, environment_key(), retries=config.retries)
        self._extra_body = dict(config.arguments)
        if config.template:
            self._extra_body["chat_template_kwargs"] = config.template
        self._outages_left = 0
        self._model = self._served_model(config.top_logprobs)
        plugin = self._client.get("stepdiv")
        if isinstance(plugin, Failure):  # which must not be taken for a server without the plugin
            self._check_server(plugin, {"max_tokens": 64})
            plugin = self._client.get("stepdiv")
        served = plugin.get("settings") if isinstance(plugin, dict) else None
        self._exact = served is not None
        self.dtype = "exact traces" if self._exact else "log-probabilities"
        if self._exact:
            self._extra_body["stepdiv"] = True
            self._model = self._served_model(config.top_logprobs)
        for name in ("steps", *_NEED_LOGITS):
            asked = config.tracking.get(name)
            asked = list(asked) if isinstance(asked, tuple) else asked
            if served is not None and asked not in (None, 0, "line", served.get(name)):
                raise ValueError(f"the server decides {name}; give that option to `stepdiv serve`")
            if asked and name in _NEED_LOGITS and not self._exact:
                raise ValueError(
                    f"--{name.replace('_', '-')} needs a server started by `stepdiv serve`"
                )

    def allow_fewer_logprobs(self, fewest: int) -> None:
        """A run that has traces with fewer than it asks for can go on with as few."""
        self._model = self._served_model(min(fewest, self._config.top_logprobs))

    def _served_model(self, fewest: int) -> ServedModel:
        config = self._config
        return ServedModel(self._client, config.model, self._extra_body, config.system, fewest)

    def replies(
        self,
        prompts: Sequence[Any],
        sampling: Sampling,
        seeds: Sequence[int],
        check: Callable[[Trace], None],
    ) -> Iterator[tuple[int, Trace | Failure]]:
        """
        Each prompt's place and result. If no request can succeed, or `check` raises a ValueError,
        no more are sent, and an OSError follows the results of those that were open.
        """
        checking = threading.Lock()

        def send(place: int) -> Trace | Failure:
            result = self._send(prompts[place], sampling, seeds[place])
            if isinstance(result, Trace):
                with checking:
                    check(result)
            return result

        try:
            yield from as_finished(send, range(len(prompts)), self._config.concurrency)
        except ValueError as error:
            raise _stopped(error) from None

    def _send(self, messages: Any, sampling: Sampling, seed: int) -> Trace | Failure:
        config = self._config
        options = {
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature if sampling.do_sample else 0,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "seed": seed >> 1,
        }
        if not self._exact:
            options |= {"logprobs": True, "top_logprobs": config.top_logprobs or None}
        asked = {name: value for name, value in options.items() if value is not None}
        result = self._model.ask(messages, asked, self._trace)
        if isinstance(result, Failure) and result.kind == "outage":
            self._outages_left -= 1
            if self._outages_left >= 0:
                return result
            self._check_server(result, asked)
        self._outages_left = _ROUNDS_OF_OUTAGE * config.concurrency
        return result

    def _check_server(self, outage: Failure, options: Json) -> None:
        """One prompt can make a server fail, and that must not stop the others."""
        control = self._model.control(options, with_first_choice)
        if isinstance(control, Failure) and outage.is_like(control):
            advice = "; lower --concurrency or raise --retries" if outage.status == 429 else ""
            raise OSError(f"{control.reason}{advice}; the same command goes on from here")

    def _trace(self, reply: Json, request: Json) -> Trace:
        tracking = {x: self._config.tracking[x] for x in ("steps", "token_classes", "thinking")}
        try:
            trace, *others = from_completion(
                reply, prompt=request["messages"], request=request, **tracking
            )
        except ValueError:  # whose advice is to ask for what this has asked for
            _, choice = with_first_choice(reply, request)
            if choice.content and not (choice.tokens or choice.exact or choice.filtered):
                raise ValueError("the server returned no log-probabilities") from None
            raise
        if others:
            raise ValueError("the reply has several choices; ask for more with --samples alone")
        if not trace.n_tokens and request["messages"][-1]["content"] == CONTROL:
            raise ValueError("a reply with no token does not show that the server scores any")
        if trace.finish_reason == "interrupted" and "content_filter" not in trace.meta:
            raise ServerFailure("the reply breaks off")
        return trace


def load(config: RunConfig) -> ServerEngine:
    return ServerEngine(config)
