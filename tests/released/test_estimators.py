"""The reply cache that release 0.1.0 wrote, and in replies.json what it answered then."""

import json
from pathlib import Path
from shutil import copy

import numpy as np
import pytest
import tiny
from openai.resources.chat import Completions
from PIL import Image

from stepdiv import estimators as e

HERE = Path(__file__).parent
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 3 + 4?"}]
CASES = [
    e.Case("2 + 3 + 4?", ["2 + 3 = 5", "So 9"]),
    e.Case(CHAT, ["9"]),
    e.Case("A story.", ["Ann", "in Rome"], questions=["Who?", "Where?"]),
]
PICTURED = e.Case("How many?", ["2"], images=[Image.new("RGB", (2, 2), "red")])


def ask(model, cache):
    """Every kind of request, with every field of a prompt and of a case in use."""
    local = e.LocalModel(model, tiny.tokenizer(), cache=cache)
    served = e.Endpoint("m", base_url="http://model.invalid/v1", api_key="none", cache=cache)
    short = {"samples": 2, "max_new_tokens": 4, "extract_answer": len}
    estimators = [e.PTrue(local), e.PSufficient(local), e.Judge(local), e.SelfCertainty(local)]
    estimators += [e.TagConfidence(local), e.SelfConsistency(local, **short)]
    estimators += [e.Verbalized(served), e.Verbalized(served, reasoning=True)]
    values = [np.concatenate([*each.by_step(CASES), each.whole(CASES)]) for each in estimators]
    values += [e.Judge(served, verdict=kind).whole([PICTURED]) for kind in ("choice", "number")]
    return [np.concatenate(values), local.write(["Hi"], 4), served.write(["Hi"], 4, 0.5)]


def test_a_cache_still_answers_every_request(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("a request was not found in the cache")

    model = tiny.counted()
    model.register_forward_pre_hook(refuse)
    monkeypatch.setattr(Completions, "create", refuse)
    values, *texts = ask(model, copy(HERE / "replies.sqlite", tmp_path))
    kept = json.loads((HERE / "replies.json").read_text())
    np.testing.assert_allclose(values, kept[0], 1e-6, equal_nan=False)
    assert texts == kept[1:]
