"""The server on loopback that the manual's examples talk to. It gives every chat the same reply."""

import functools
import json

import real
from servers import chat_reply, stand_in

import stepdiv
from stepdiv.cli.serve import Describer

TOKENS = ["Add", " them", ".\n", "12", " +", " 30", " =", " 42", "\n", "It", " is", " 42", "."]
TEXT = "".join(TOKENS)
LOGPROBS = [x["logprob"] for x in chat_reply(TOKENS)["choices"][0]["logprobs"]["content"]]


def scored(chats, texts):
    return stepdiv.score(*real.load(), chats, texts, token_classes=["numbers"])


@functools.cache
def describer():
    """What `stepdiv serve` adds to a choice, when it was started with a gate."""
    chats = [[{"role": "user", "content": f"What is {i} + 1?"}] for i in range(24)]
    traces = scored(chats, [f"It is\n{i + 1 + i % 2 * 50}" for i in range(24)])
    return Describer(stepdiv.Gate(risk=0.6).fit(traces, [i % 2 == 0 for i in range(24)]))


def events(choice):
    entries = choice["logprobs"]["content"] if choice["logprobs"] else [None] * len(TOKENS)
    parts = [
        {"delta": {"content": token}, "logprobs": entry and {"content": [entry]}}
        for token, entry in zip(TOKENS, entries, strict=True)
    ]
    parts.append(
        {"delta": {}} | {x: choice[x] for x in ("finish_reason", "stepdiv") if x in choice}
    )
    for part in parts:
        chunk = {"id": "1", "object": "chat.completion.chunk", "choices": [part | {"index": 0}]}
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


def answer(body):
    if body.path != "/v1/chat/completions":
        return 404, {"error": {"message": f"tests/example_server.py lacks {body.path}"}}
    (choice,) = (reply := chat_reply(TOKENS, body.get("top_logprobs") or 0))["choices"]
    if not body.get("logprobs"):
        choice["logprobs"] = None
    if body.get("stepdiv"):
        (trace,) = scored([body["messages"]], [TEXT])
        trace.end("stop")
        choice["stepdiv"] = describer()(trace)
    return 200, "".join(events(choice)).encode() if body.get("stream") else reply


serving = functools.partial(stand_in, answer)
