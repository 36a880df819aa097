"""What `--engine vllm` asks of vLLM. test_vllm_engine.py runs the whole command."""

import os
import sys
from types import SimpleNamespace as Namespace

import pytest
import torch
import vllm_stand_in

import stepdiv.vllm
from stepdiv.toolkit.runs.engine_vllm import VllmEngine
from stepdiv.toolkit.runs.run_config import RunConfig, Sampling


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(5), {"temperature": 0, "top_p": 0.8, "top_k": 50}),
        (Sampling(5, True), {"temperature": 0.7, "top_p": 0.8, "top_k": 50}),
        (Sampling(5, True, 1.5, top_k=0), {"temperature": 1.5, "top_p": 0.8, "top_k": 0}),
    ],
)
def test_sampling_is_as_in_transformers(monkeypatch, sampling, expected):
    monkeypatch.setitem(sys.modules, "vllm", Namespace(SamplingParams=dict))
    monkeypatch.setattr(stepdiv.vllm, "generate", lambda llm, prompts, params: params)
    configured = {"temperature": 0.7, "top_p": 0.8, "max_tokens": 2}
    config = Namespace(dtype=torch.bfloat16, get_diff_sampling_param=lambda: configured)
    engine = VllmEngine(Namespace(model_config=config, get_tokenizer=lambda: None))
    common = expected | {"max_tokens": 5, "detokenize": False}
    assert engine.generate([[1], [2]], sampling, [7, 8]) == [common | {"seed": s} for s in (7, 8)]
    assert engine.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("given", "message", "cards"),
    [
        ({"device": "cuda:1", "dtype": "int8"}, "dtype must be", "6"),
        ({"device": "cuda:2"}, "no device 'cuda:2'", "4,6"),
        ({"device": "cpu"}, "runs on cuda, not on cpu", "4,6"),
        ({"arguments": {"logits_processors": []}}, "cannot set logits_processors", "4,6"),
    ],
)
def test_what_cannot_be_served_is_refused_before_vllm_starts(monkeypatch, given, message, cards):
    vllm_stand_in.install(monkeypatch)
    platforms = Namespace(current_platform=Namespace(device_type="cuda"))
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,6"})
    with pytest.raises(ValueError, match=message):
        RunConfig("model", "vllm", **given).start_engine()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == cards
