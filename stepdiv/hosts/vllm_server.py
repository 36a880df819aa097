"""The middleware that `stepdiv serve` gives vLLM's server: it adds traces to the replies."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from stepdiv.hosts.vllm_async import Exchange, TracedEngine, current
from stepdiv.hosts.vllm_requests import KEY

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_PATHS = ("/v1/chat/completions", "/v1/completions")


def _read_request(exchange: Exchange, body: bytes) -> None:
    try:
        request = json.loads(body) if KEY.encode() in body else {}
    except (ValueError, RecursionError):  # vLLM says what is wrong with it
        return
    if isinstance(request, dict) and request.get(KEY) not in (None, False):
        exchange.traced = True
        if request[KEY] is not True:
            exchange.refuse(400, '"stepdiv" must be true or false; the server decides the options')
        elif request.get("use_beam_search"):
            exchange.refuse(400, "stepdiv cannot follow beam search, which reorders its rows")
        elif request.get("max_tokens") == 0:
            exchange.refuse(400, "stepdiv traces what is generated, so max_tokens must be above 0")


def _with_traces(exchange: Exchange, data: bytes) -> bytes:
    """Of a whole reply, or of one event of a stream. A choice gets its trace as it finishes."""
    reply = json.loads(data)
    for choice in reply.get("choices") or ():
        if choice.get("finish_reason") and choice["index"] in exchange.results:
            choice[KEY] = exchange.results.pop(choice["index"])
    return json.dumps(reply).encode()


class _Reply:
    """Passes on the reply to a request that did not opt in, and edits any other."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self._exchange, self._send = exchange, send
        self._start: Message = {}
        self._streams, self._held = False, b""

    async def __call__(self, message: Message) -> None:
        exchange = self._exchange
        if message["type"] == "http.response.start" and exchange.traced:
            kind = dict(message["headers"]).get(b"content-type", b"")
            self._start, self._streams = message, b"event-stream" in kind and not exchange.refusal
            if not self._streams:
                return
        elif message["type"] == "http.response.body" and self._start:
            self._held += message.get("body", b"")
            if self._streams:
                *events, self._held = self._held.split(b"\n\n")
                message = {**message, "body": b"".join(map(self._event, events))}
            elif message.get("more_body"):
                return
            else:
                message = await self._whole(message)
        await self._send(message)

    def _event(self, event: bytes) -> bytes:
        if self._exchange.results and event.startswith(b"data: {"):
            event = b"data: " + _with_traces(self._exchange, event.removeprefix(b"data: "))
        return event + b"\n\n"

    async def _whole(self, message: Message) -> Message:
        status, body = self._start["status"], self._held
        headers = dict(self._start["headers"])
        if self._exchange.refusal and status != 401:
            status, why = self._exchange.refusal
            body = json.dumps({"error": {"message": why, "type": KEY, "code": status}}).encode()
            headers[b"content-type"] = b"application/json"
        elif status == 200:
            body = _with_traces(self._exchange, body)
        headers[b"content-length"] = b"%d" % len(body)
        await self._send({**self._start, "status": status, "headers": [*headers.items()]})
        return {**message, "body": body}


class Middleware:
    """The API key is checked inside this, and it does nothing for a request until vLLM reads it."""

    make_engine: ClassVar[Callable[[Any], TracedEngine]]
    """Set before the server starts, since vLLM makes this class from its name alone."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._engine: TracedEngine | None = None

    async def __call__(
        self, scope: Any, receive: Callable[[], Awaitable[Message]], send: Send
    ) -> None:
        if self._engine is None:
            self._engine = Middleware.make_engine(scope["app"].state.engine_client)
            scope["app"].add_api_route(f"/v1/{KEY}", self._engine.status, response_model=None)
        if scope["type"] != "http" or not scope["path"].endswith(_PATHS):
            return await self._app(scope, receive, send)
        exchange, parts = Exchange(), list[bytes]()

        async def watched() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                parts.append(message.get("body", b""))
                if not message.get("more_body"):
                    _read_request(exchange, b"".join(parts))
                    parts.clear()
            return message

        token = current.set(exchange)
        try:
            await self._app(scope, watched, _Reply(exchange, send))
        finally:
            current.reset(token)
