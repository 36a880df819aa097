"""A model whose weights are offloaded to disk gives the numbers of the same model in memory."""

import gc
import tempfile

import numpy as np
import pytest
import real
import tiny
import torch
import transformers
from transformers import AutoModelForSequenceClassification

import stepdiv
from stepdiv import estimators
from stepdiv.estimators.models.language_model import Prompt
from stepdiv.estimators.models.local import fingerprint
from stepdiv.hosts.loading import load_model
from stepdiv.toolkit.runs.engine_transformers import TransformersEngine
from stepdiv.toolkit.runs.run_config import Sampling

PROMPTS, RESPONSES = ["1+1?", "And 20+20?"], ["Add.\nSo 2.", "Add them.\nIt is 40.\nSo 40."]
CASES = [estimators.Case("1+1?", ["Add.", "So 2."]), estimators.Case("1+1?", ["Add.", "So 3."])]
ON_DISK = {"": "disk"}
BODY_ON_DISK = {"model": "disk", "lm_head": "cpu"}
FAMILIES = {
    "tied": ("llama", {"tie_word_embeddings": True}, ON_DISK),
    "head in memory": ("llama", {}, BODY_ON_DISK),
    "soft cap": ("gemma2", {}, ON_DISK),
    "experts": ("mixtral", {"num_local_experts": 2}, BODY_ON_DISK),
    "encoder": ("t5", {}, ON_DISK),
}


def saved(model, path):
    model.save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return str(path)


def skip_unless_loadable(device_map):
    if device_map == ON_DISK and transformers.__version__ < "5":
        pytest.skip("transformers 4 cannot put a whole model on disk")


def both_ways(name, device_map):
    skip_unless_loadable(device_map)
    whole, tokenizer = load_model(name, "cpu")
    offloaded, _ = load_model(name, device_map=device_map)
    assert offloaded.device.type == "meta"
    return whole, offloaded, tokenizer


@pytest.fixture(scope="module", params=[*FAMILIES, pytest.param(real.SMOL, marks=pytest.mark.slow)])
def models(request, tmp_path_factory):
    if request.param == real.SMOL:
        return both_ways(real.SMOL, ON_DISK)
    kind, options, device_map = FAMILIES[request.param]
    return both_ways(saved(tiny.model(kind, **options), tmp_path_factory.mktemp(kind)), device_map)


def assert_same_traces(expected, traces):
    for want, got in zip(expected, traces, strict=True):
        assert got.text == want.text
        for table in ("tokens", "steps", "csd", "sfc"):
            for name, column in getattr(want, table).items():
                if np.asarray(column).dtype.kind == "f":
                    np.testing.assert_allclose(getattr(got, table)[name], column, 1e-5, 1e-5)


def test_generating(models):
    *both, tokenizer = models
    prompts, engines = (
        tokenizer(PROMPTS).input_ids,
        (TransformersEngine(m, tokenizer) for m in both),
    )
    assert_same_traces(*(e.generate(prompts, Sampling(6, True), [0, 1]) for e in engines))


@pytest.mark.parametrize("explained", [True, False])
def test_scoring_with_probes(models, explained, monkeypatch):
    if not explained:  # so that the head is reached through the whole model
        monkeypatch.setattr("stepdiv.core.scoring.split_model._finishes", lambda config: ())
    *both, tokenizer = models
    options = {"answer_probe": True, "hidden_states": True}
    expected, traces = (stepdiv.score(m, tokenizer, PROMPTS, RESPONSES, **options) for m in both)
    assert {"answer/logprob", "hidden"} <= set(traces[0].steps)
    assert_same_traces(expected, traces)


def test_estimators(models):
    *both, tokenizer = models
    asked = [estimators.LocalModel(model, tokenizer) for model in both]
    for kind in (estimators.PTrue, estimators.SelfCertainty):
        want, got = (np.concatenate(kind(local).by_step(CASES)) for local in asked)
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, equal_nan=False)
    prompts = [Prompt([{"role": "user", "content": text}]) for text in PROMPTS]
    want, got = (local.write(prompts, max_new_tokens=4, temperature=1.0) for local in asked)
    assert got == want
    assert fingerprint(both[0]) == fingerprint(both[1])


def test_models_that_differ_only_on_disk_share_no_cache(tmp_path):
    model = tiny.model()
    first = saved(model, tmp_path / "first")
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.neg_()
    names = first, saved(model, tmp_path / "second")
    assert len({fingerprint(load_model(name, device_map=BODY_ON_DISK)[0]) for name in names}) == 2


def test_a_reward_model(tmp_path):
    skip_unless_loadable(ON_DISK)
    name = saved(
        AutoModelForSequenceClassification.from_config(tiny.config(num_labels=1)), tmp_path
    )
    whole, offloaded = (estimators.RewardModel(name, device_map=x) for x in (None, ON_DISK))
    assert offloaded.model.device.type == "meta"
    np.testing.assert_allclose(
        offloaded.by_step(CASES), whole.by_step(CASES), 1e-5, equal_nan=False
    )


def test_weights_written_for_offloading_go_with_their_model(tmp_path, monkeypatch):
    name = saved(tiny.model("mixtral", num_local_experts=2), tmp_path / "model")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, _ = load_model(name, device_map=BODY_ON_DISK)
    (folder,) = tmp_path.glob("stepdiv-offload-*")
    del model
    gc.collect()
    assert not folder.exists()
