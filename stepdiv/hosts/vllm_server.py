"""The middleware that `stepdiv serve` gives vLLM's server: it adds traces to the replies."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from stepdiv.hosts.vllm_async import Exchange, TracedEngine, current
from stepdiv.hosts.vllm_requests import KEY

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_RESPONSES = "/v1/responses"
_PATHS = ("/v1/chat/completions", "/v1/completions", _RESPONSES)
_LAST_EVENTS = ("response.completed", "response.incomplete")
_IN_A_FORM = re.compile(rb'form-data; name="%b"\r\n(?:.+\r\n)*\r\n(?!false\r\n)' % KEY.encode())


def _fields(body: bytes) -> dict[str, Any]:
    """Of a request that may ask for a trace. vLLM says what is wrong with one that is malformed."""
    if KEY.encode() not in body:
        return {}
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {KEY: True} if body.startswith(b"--") and _IN_A_FORM.search(body) else {}
    return fields if isinstance(fields, dict) else {}


def _objection(path: str, request: dict[str, Any]) -> str | None:
    if not path.endswith(_PATHS):
        return f'stepdiv does not trace this route; leave "{KEY}" out, or use {", ".join(_PATHS)}'
    if request[KEY] is not True:
        return f'"{KEY}" must be true or false; the server decides the options'
    if request.get("use_beam_search"):
        return "stepdiv cannot follow beam search, which reorders its rows"
    if request.get("max_tokens") == 0:
        return "stepdiv traces what is generated, so max_tokens must be above 0"
    if request.get("background") and path.endswith(_RESPONSES):
        return "a trace travels only in its own reply, so the request cannot run in the background"
    return None


def _with_traces(exchange: Exchange, data: bytes) -> bytes:
    """Of a whole reply, or of one event of a stream. A choice gets its trace as it finishes."""
    reply = json.loads(data)
    for choice in reply.get("choices") or ():
        if choice.get("finish_reason") and choice["index"] in exchange.results:
            choice[KEY] = exchange.results.pop(choice["index"])
    response = reply["response"] if reply.get("type") in _LAST_EVENTS else reply
    if response.get("object") == "response" and exchange.results:
        response[KEY] = exchange.results.pop(0)
    return json.dumps(reply).encode()


def _error(status: int, why: str) -> dict[str, Any]:
    return {"error": {"message": why, "type": KEY, "code": status}}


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

    async def explain_break(self) -> bool:
        """Whether it was stepdiv that broke off a stream, which then ends with the reason."""
        if not (self._streams and self._exchange.refusal):
            return False
        event = json.dumps({"type": "error"} | _error(*self._exchange.refusal)).encode()
        await self._send(
            {"type": "http.response.body", "body": b"event: error\ndata: %b\n\n" % event}
        )
        return True

    def _event(self, event: bytes) -> bytes:
        fields, name, data = event.partition(b"data: ")
        if self._exchange.results and data.startswith(b"{"):
            data = _with_traces(self._exchange, data)
        return fields + name + data + b"\n\n"

    async def _whole(self, message: Message) -> Message:
        status, body = self._start["status"], self._held
        headers = dict(self._start["headers"])
        if self._exchange.refusal and status != 401:
            status = self._exchange.refusal[0]
            body = json.dumps(_error(*self._exchange.refusal)).encode()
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
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange, parts = Exchange(one_turn=scope["path"].endswith(_RESPONSES)), list[bytes]()

        async def watched() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                parts.append(message.get("body", b""))
                if not message.get("more_body"):
                    request = _fields(b"".join(parts))
                    parts.clear()
                    exchange.traced = request.get(KEY) not in (None, False)
                    if exchange.traced and (why := _objection(scope["path"], request)):
                        exchange.refuse(400, why)
                        # vLLM does nothing for malformed JSON, and its complaint gives way to ours.
                        return {**message, "body": message.get("body", b"") + b"!"}
            return message

        reply, token = _Reply(exchange, send), current.set(exchange)
        try:
            await self._app(scope, watched, reply)
        except Exception:
            if not await reply.explain_break():
                raise
        finally:
            current.reset(token)
