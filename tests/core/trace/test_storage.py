import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import toy

import stepdiv

FILES = Path(__file__).parent / "files"


@pytest.fixture(scope="module")
def traces():
    full = toy.track(toy.encode("é 1\n\0b\nc<eos>"), token_classes=["numbers"], confidence_k=2)
    full.group, full.sample, full.answer, full.label = "g", 3, "1", False
    full.meta = {"level": 2, "nested": {"x": [1.5, None, "ü"]}}
    full.steps["hidden"] = np.arange(12, dtype=np.float16).reshape(4, 3).T
    (empty,) = stepdiv.Tracker(toy.tokenizer()).finish([0])
    return [full, empty, toy.track(toy.encode("a"), sfc=False, steps=4), stepdiv.Trace()]


@pytest.fixture
def path(tmp_path, traces):
    stepdiv.save(traces, tmp_path / "traces.safetensors")
    return tmp_path / "traces.safetensors"


def test_everything_comes_back(path, traces):
    for loaded, saved in zip(stepdiv.load(str(path)), traces, strict=True):
        toy.assert_same(loaded, saved)
        assert [getattr(x, "dtype", None) for x in loaded.steps.values()] == [
            getattr(x, "dtype", None) for x in saved.steps.values()
        ]


def test_no_traces_and_a_lone_one(path, traces):
    stepdiv.save([], path)
    assert stepdiv.load(path) == []
    stepdiv.save(traces[0], path)
    assert len(stepdiv.load(path)) == 1


def test_format_version_1_opens():
    (trace,) = stepdiv.load(FILES / "traces-v1.safetensors")
    assert trace.steps["text"] == ["a 1\n", "b"]
    assert (trace.label, trace.meta, trace.settings["steps"]) == (True, {"level": 2}, "line")
    toy.assert_numbers(trace, torch.arange(50.0).view(5, 10).cos().repeat(1, 30))


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="truncated"):
        stepdiv.load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text(json.dumps({"traces": []})),
        lambda path: path.write_text("hi"),
        lambda path: torch.save({}, path),
        lambda path: safetensors.torch.save_file({"w": torch.ones(2).bfloat16()}, path),
    ],
)
def test_a_foreign_file(path, write):
    write(path)
    with pytest.raises(ValueError, match="not a stepdiv traces file"):
        stepdiv.load(path)


def test_a_newer_file(path):
    safetensors.numpy.save_file({}, path, {"format": "stepdiv.traces", "format_version": "99"})
    with pytest.raises(ValueError, match=r"version 99, which is newer .* upgrade"):
        stepdiv.load(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        stepdiv.load(tmp_path / "nothing")


def test_a_failed_save_leaves_the_old_file(path, traces, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        stepdiv.save([], path)
    assert len(stepdiv.load(path)) == len(traces)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"meta": {"when": object()}}, r"traces\[0\].meta\['when'\] is a object"),
        ({"meta": {1: "one"}}, "only string keys"),
        ({"steps": {"x": [None]}}, r"steps\['x'\] cannot be saved"),
    ],
)
def test_what_cannot_be_saved_is_named(path, fields, message):
    with pytest.raises(TypeError, match=message):
        stepdiv.save([stepdiv.Trace(**fields)], path)
