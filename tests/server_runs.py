"""Replies of a server that solves sums, and `stepdiv generate` against it."""

from pathlib import Path

from commands import run, sums, write
from servers import chat_reply

import stepdiv
from stepdiv.hosts.served_model import CONTROL


def question(body):
    return body["messages"][-1]["content"]


def asked(requests):
    return [question(body) for body in requests if question(body) != CONTROL]


def solve(body):
    term = 0 if question(body) == CONTROL else int(question(body).partition("+")[0])
    return 200, chat_reply(["So", f" {2 * term}"], min(body.get("top_logprobs", 0), 12))


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}


def refusal(param, message):
    return error(400, message, param=param)


def generate(url, *options, rows=6):
    return run("generate", *write(*sums(rows)), "--base-url", url, "--top-logprobs", 5, *options)


def saved():
    return [trace.group for trace in stepdiv.load("run")] if Path("run").exists() else []


def stored_text():
    return "".join(path.read_text("latin-1") for path in Path("run").iterdir())


def another_model(body):
    return 200, solve(body)[1] | {"model": "other"}
