"""
stepdiv in vLLM's real engine, against transformers. It is run on demand, where vLLM is installed:

    python -P -m pytest -m slow tests/hosts/test_vllm_engine.py

STEPDIV_VLLM_ARGUMENTS may hold, as JSON, further arguments that vLLM needs on this machine.
"""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepdiv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]

SCRIPT = str(Path(__file__).with_name("run_vllm.py"))
JOBS = runpy.run_path(SCRIPT)


@pytest.fixture(scope="module")
def smol():
    """On the CPU, which leaves the card to vLLM."""
    model = AutoModelForCausalLM.from_pretrained(JOBS["SMOL"], dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(JOBS["SMOL"])


def python(*arguments, **variables):

    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def traces_of(job, folder, **variables):
    done = python(SCRIPT, job, folder, **variables)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return stepdiv.load(folder / "traces")


def assert_as_in_transformers(traces, smol, **options):
    """The two run the model with other kernels, so its logits differ in their last digits."""
    ids = [[trace.prompt_ids for trace in traces], [trace.token_ids for trace in traces]]
    worst = 0
    for trace, scored in zip(traces, stepdiv.score(*smol, *ids, **options), strict=True):
        assert (trace.text, trace.prompt) == (scored.text, scored.prompt)
        assert trace.settings == scored.settings | {"sampling": trace.settings["sampling"]}
        for table in ("tokens", "steps", "csd", "sfc"):
            ours, theirs = getattr(trace, table), getattr(scored, table)
            assert ours.keys() == theirs.keys()
            for name, values in theirs.items():
                if np.asarray(values).dtype.kind == "f":
                    np.testing.assert_allclose(ours[name], values, 1e-3, 1e-3, err_msg=name)
                    worst = np.nanmax(abs(ours[name] - values), initial=worst)
                else:
                    np.testing.assert_equal(ours[name], values, name)
    print(f"largest difference from transformers: {worst:.1e}")


@pytest.mark.parametrize("multiprocessing", ["1", "0"])
def test_a_crowded_engine(multiprocessing, smol, tmp_path):
    traces = traces_of("crowded", tmp_path, VLLM_ENABLE_V1_MULTIPROCESSING=multiprocessing)
    greedy, _, *samples, stopped, chat, single, again = traces
    assert greedy.meta["preemptions"] > 0
    assert [trace.token_ids.tolist() for trace in samples] == greedy.meta["samples"]
    assert [trace.sample for trace in samples] == [0, 1, 2]
    assert stopped.text.endswith("\n5") and greedy.text.startswith(stopped.text)
    assert chat.token_ids[-1] == smol[1].eos_token_id
    reasons = [trace.finish_reason for trace in (greedy, stopped, chat, single)]
    assert (reasons, single.n_tokens) == (["length", "stop", "stop", "length"], 1)
    expected = smol[0].generate(torch.tensor(greedy.prompt_ids)[None], max_new_tokens=18)
    assert greedy.token_ids.tolist() == again.token_ids.tolist() == expected[0, -18:].tolist()
    assert greedy.n_steps > 2
    assert_as_in_transformers(traces, smol, **JOBS["OPTIONS"])


def test_the_manuals_example(smol, tmp_path):
    traces = traces_of("manual", tmp_path)
    assert [trace.sample for trace in traces] == [0, 1, 0, 1]
    assert_as_in_transformers(traces, smol, confidence_k=20)


def test_speculative_decoding_is_refused_at_start_up(tmp_path):
    done = python(SCRIPT, "speculating", tmp_path)
    assert done.returncode != 0
    assert "stepdiv cannot follow speculative decoding" in done.stdout + done.stderr


def test_the_command(smol, tmp_path):
    questions = ["What is 2 + 3?", "Is this too long? " * 30, "What is 7 - 1?"]
    rows = [json.dumps({"question": question, "answer": "5"}) for question in questions]
    (tmp_path / "problems.jsonl").write_text("\n".join(rows))
    arguments = JOBS["SMALL"] | JOBS["OWN_ARGUMENTS"]
    options = ["--dtype", arguments.pop("dtype"), "--max-new-tokens", 10, "--json"]
    options += [f"--engine-arg={name}={json.dumps(value)}" for name, value in arguments.items()]
    files = [tmp_path / "problems.jsonl", "--model", JOBS["SMOL"], "-o", tmp_path / "run"]
    done = python("-m", "stepdiv", "generate", *files, "--engine", "vllm", *options)
    assert "maximum model length" in done.stderr, done.stderr[-6000:]
    json.loads(done.stdout)
    traces = stepdiv.load(tmp_path / "run")
    assert [question in t.prompt for question, t in zip(questions[::2], traces, strict=True)] == [
        True
    ] * 2
    assert_as_in_transformers(traces, smol, token_classes=["numbers"])
