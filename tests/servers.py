"""Replies in servers' shapes, made from logits, and a stand-in server on loopback."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

KEY = "sk-made-up-for-this-test"


def entries(tokens, k=3, seed=0):
    """Chat entries for these tokens, among 12 others, and the whole distributions behind them."""
    names = [*dict.fromkeys(tokens), *(f"other {i}" for i in range(12))]
    random = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(len(tokens), len(names), generator=random, dtype=torch.float64)
    logs = logits.log_softmax(-1)

    def entry(row, at):
        data = names[at] if isinstance(names[at], bytes) else names[at].encode()
        return {"token": data.decode(errors="replace"), "bytes": [*data], "logprob": row[at].item()}

    return [
        entry(row, names.index(token))
        | {"top_logprobs": [entry(row, at) for at in row.topk(k).indices]}
        for token, row in zip(tokens, logs, strict=True)
    ], logs


def chat_reply(tokens, k=3, seed=0, finish_reason="stop", **message):
    content = entries(tokens, k, seed)[0]
    message = {"role": "assistant", "content": "".join(x["token"] for x in content)} | message
    choice = {"index": 0, "message": message, "logprobs": {"content": content}}
    return {"model": "m", "choices": [choice | {"finish_reason": finish_reason}]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(command, log, ready):
    """Runs a server's command, and waits until its log says `ready`."""
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while server.poll() is None and ready not in log.read_text():
                time.sleep(0.2)
            assert server.poll() is None, log.read_text()
            yield
        finally:
            server.kill()


class Body(dict):
    """A request's JSON, with its `path` and its `authorization`."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 64  # a connection that finds the queue full waits for a second


@contextlib.contextmanager
def stand_in(answer):
    """
    `answer` gives a status and a reply for a request's body, or None to hang up. Yields the URL
    and the bodies. A reply that is an iterator is streamed, and a None in it hangs up.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = Body(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            body.path, body.authorization = self.path, self.headers["Authorization"]
            requests.append(body)
            if (answered := answer(body)) is None:
                return
            status, reply = answered
            if isinstance(reply, Iterator):
                return self.stream(reply)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def stream(self, chunks):
            self.protocol_version = "HTTP/1.1"  # whose framing shows that a body broke off
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                for chunk in chunks:
                    if chunk is None:
                        return
                    event = f"data: {json.dumps(chunk)}\n\n".encode()
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
                self.wfile.write(b"0\r\n\r\n")

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
