"""A user's own divergences between steps."""

import numpy as np
import pytest
import tiny
import torch
import toy
from remote import Accelerator, Remote

import stepdiv


def total_variation(p, q):
    return (p - q).abs().sum(-1) / 2


def kl(p, q):
    return (p * (p.log() - q.log())).sum(-1)


MINE = {"tv": total_variation, "my_kl": kl}


def test_values_for_every_pair_and_class(on):
    ids = toy.encode("a1\nb\n" * 10)
    logits = toy.logits_for(ids)
    options = {"extra_divergences": MINE, "token_classes": ["numbers"], "backend": on.backend}
    tracker = stepdiv.Tracker(toy.tokenizer(), **options)
    for row, token in zip(logits, ids, strict=True):
        tracker.update(on(row[None]), [token])
    (trace,) = tracker.unpack(tracker.finish_packed())
    parts = logits.double().softmax(-1).split(trace.steps["length"].tolist())
    steps = torch.stack([part.mean(0) for part in parts])
    np.testing.assert_allclose(trace.csd["tv"], total_variation(steps[:-1], steps[1:]), atol=1e-5)
    np.testing.assert_allclose(trace.sfc["tv"], total_variation(steps[:-1], steps[-1:]), atol=1e-5)
    np.testing.assert_allclose(trace.csd["my_kl"], trace.csd["kl"], 1e-5, 1e-5)
    assert np.isnan(trace.csd["numbers/tv"]).all()  # every other step has no number
    assert "tv next" in str(trace) and "csd/tv" in trace.to_dict()


def test_they_make_no_update_wait(monkeypatch):
    event = torch.cpu.Event()
    stream = type("Stream", (), {"record_event": lambda self: event})()
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    ids = toy.encode("a\nb\n" * 6)
    tracker = stepdiv.Tracker(toy.tokenizer(), extra_divergences=MINE)
    with Accelerator() as device:
        for row, token in zip(toy.logits_for(ids), ids, strict=True):
            tracker.update(Remote(row[None]), torch.full((1,), token, device="meta"))
        assert device.waits == []
        (trace,) = tracker.finish()
    np.testing.assert_allclose(trace.sfc["my_kl"], trace.sfc["kl"], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"js": kl}, "uses the name 'js'"),
        ({"a/b": kl}, "without a slash"),
        ({"mine": lambda p, q: p - q}, r"\['mine'\] must return shape \[2\]"),
    ],
)
def test_a_wrong_one_is_refused_before_any_token(given, message):
    with pytest.raises(ValueError, match=message):
        stepdiv.score(tiny.model(), toy.tokenizer(), ["a"], ["b"], extra_divergences=given)
