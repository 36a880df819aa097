"""A model with random weights, saved in a folder as a user's would be, and commands to run it."""

import json
from pathlib import Path

import tiny
import toy
from typer.testing import CliRunner

from stepdiv.cli.app import app


def save_model(seed=0):
    tiny.model(seed=seed).save_pretrained("tiny")
    toy.tokenizer().save_pretrained("tiny")


def sums(count):
    """Rows for `generate` or `score`. Every third response is wrong."""
    responses = (f"Add them.\nSo {2 * i + (i % 3 == 0)}." for i in range(count))
    return [
        {"id": f"p{i}", "question": f"{i}+{i}?", "answer": 2 * i, "response": response}
        for i, response in enumerate(responses)
    ]


def write(*rows):
    """The arguments that turn these rows into the folder `run`."""
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "in.jsonl", "--model", "tiny", "-o", "run", "--json"


def run(*arguments, code=0):
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    if code:
        return result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout
