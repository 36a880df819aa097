import json
import sys

import pytest
from commands import run, save_model, sums, write

import stepdiv
from stepdiv.cli.estimator_options import EstimatorLoader, EstimatorOptions
from stepdiv.hosts.loading import load_model
from stepdiv.toolkit.runs.ranks import Ranks

LAYER_ON_DISK = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
LAYER_ON_DISK |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


@pytest.fixture(autouse=True)
def with_a_tiny_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_model()


def test_a_run_goes_on_under_another_device_map(monkeypatch):
    loaded = []
    monkeypatch.setattr(
        "stepdiv.hosts.loading.load_model", lambda *x: loaded.append(load_model(*x)) or loaded[-1]
    )
    command = ("generate", *write(*sums(3)), "--max-new-tokens", 4, "--dtype", "float32")
    run(*command, "--limit", 1, "--device-map", "auto")
    run(*command, "--limit", 2, "--device-map", json.dumps(LAYER_ON_DISK))
    run(*command)
    assert [any(p.is_meta for p in model.parameters()) for model, _ in loaded] == [0, 1, 0]
    run(*command, "-o", "plain", "--batch-size", 1)
    for mapped, plain in zip(stepdiv.load("run"), stepdiv.load("plain"), strict=True):
        assert mapped.tokens["entropy"] == pytest.approx(plain.tokens["entropy"], abs=1e-4)


def test_the_models_that_estimators_ask_take_it_too(tmp_path):
    options = EstimatorOptions("tiny", judge="tiny", device_map=json.dumps(LAYER_ON_DISK))
    loader = EstimatorLoader(options, ["p_true"], tmp_path / "cache")
    for local in (loader.model, loader.judge):
        assert local.model.hf_device_map == LAYER_ON_DISK


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("auto", "--device", "cpu"), "give only one"),
        (("auto", "--engine", "vllm"), "tensor_parallel_size"),
        (("{model: 0}",), "or JSON with each module's place"),
        (("{}",), "or JSON with each module's place"),
        (("",), "or JSON with each module's place"),
        (('{"model": null}',), "or JSON with each module's place"),
        (('{"model": 99}',), "there is no device 99"),
    ],
)
def test_a_device_map_that_cannot_be_used_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        run("generate", *write(*sums(1)), "--device-map", *options)


def test_ranks_of_one_machine_cannot_each_take_all_its_devices(monkeypatch):
    monkeypatch.setattr(Ranks, "local_size", 2)
    with pytest.raises(ValueError, match="--nproc-per-node 1"):
        run("score", *write(*sums(1)), "--device-map", "auto")


def test_without_accelerate_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ImportError, match=r"needs accelerate.*\[gpu\]"):
        run("score", *write(*sums(1)), "--device-map", "auto")
