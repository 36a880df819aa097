"""
stepdiv in vLLM's real engine, against transformers. It is run on demand, where vLLM is installed:

    python -P -m pytest -m slow tests/hosts/test_vllm_engine.py

STEPDIV_VLLM_ARGUMENTS may hold, as JSON, further arguments that vLLM needs on this machine.
"""

import importlib.metadata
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
from servers import free_port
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


def needs(minor):
    if int(importlib.metadata.version("vllm").split(".")[1]) < minor:
        pytest.skip(f"needs vLLM 0.{minor}")


def traces_of(job, folder, arguments=None, **variables):
    done = python(SCRIPT, job, folder, json.dumps(arguments or {}), **variables)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return stepdiv.load(folder / "traces")


def assert_as_in_transformers(traces, smol, **options):
    """The two run the model with other kernels, so its logits differ in their last digits."""
    ids = [[trace.prompt_ids for trace in traces], [trace.token_ids for trace in traces]]
    worst = 0
    for trace, scored in zip(traces, stepdiv.score(*smol, *ids, **options), strict=True):
        assert (trace.text, trace.prompt) == (scored.text, scored.prompt)
        of_the_run = {
            x: own for x, own in trace.settings.items() if x in ("sampling", "instruction")
        }
        assert trace.settings == scored.settings | of_the_run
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


NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
DRAFT_MODEL = {"method": "draft_model", "num_speculative_tokens": 2, "model": JOBS["SMOL"]}
ENGINES = {  # the oldest version that has it, its batches in flight, and its arguments
    "sync": (31, 1, {}),
    "async": (31, 2, {}),
    "depth3": (35, 3, {"async_scheduling_depth": 3}),
    "ngram-sync": (32, 1, {"speculative_config": NGRAM}),
    "ngram-async": (32, 2, {"speculative_config": NGRAM}),
    "drafter-async": (31, 2, {"speculative_config": DRAFT_MODEL}),
}


def as_transformers_draws(trace, smol, **options):
    prompt = torch.tensor(trace.prompt_ids)[None]
    drawn = smol[0].generate(prompt, max_new_tokens=trace.n_tokens, do_sample=False, **options)
    return trace.token_ids.tolist() == drawn[0, prompt.shape[1] :].tolist()


def assert_reported(steps, trace):
    assert [step["text"] for step in steps] == trace.steps["text"]
    np.testing.assert_allclose([step["entropy"] for step in steps], trace.steps["entropy"])
    for name, values in trace.csd.items():
        np.testing.assert_equal([step["csd"][name] for step in steps], [np.nan, *values])


@pytest.mark.parametrize("engine", ENGINES)
def test_a_crowded_engine(engine, smol, tmp_path):
    """This also pins the hook: a version that passed it by would give no tokens, or others."""
    oldest, in_flight, arguments = ENGINES[engine]
    needs(oldest)
    arguments = arguments | {"async_scheduling": in_flight > 1}
    apart = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(in_flight > 1))}
    traces = traces_of("crowded", tmp_path, arguments, **apart)
    facts = json.loads((tmp_path / "facts.json").read_text())
    print({name: fact for name, fact in facts.items() if name != "steps"})
    assert facts["in flight"] == in_flight and facts["num_preemptions"] > 0
    assert "wake_up" in facts["asleep"]
    if "speculative_config" in arguments:
        assert 0 < facts["spec_decode_num_accepted_tokens"] < facts["spec_decode_num_draft_tokens"]

    *named, first, second, stopped, cut = traces
    ends = {trace.meta["name"]: (trace.text, trace.finish_reason) for trace in named}
    assert ends["stop string"] == (" fox\nblue owl", "stop")
    assert ends["stop token"] == (" fox\nblue owl\ngreen cat", "stop")
    assert ends["limit"] == (" fox\nblue owl\ngreen cat", "length")
    assert named[-2].token_ids[-1] == smol[1].eos_token_id and ends["end token"][1] == "stop"
    assert named[0].n_steps > 2 and named[-1].n_tokens == 1
    for trace in [*named, stopped, cut]:
        penalty = 1.1 if trace.meta.get("name") == "penalised" else 1.0
        assert as_transformers_draws(trace, smol, repetition_penalty=penalty)
    assert [trace.token_ids.tolist() for trace in (first, second)] == facts["untraced samples"]

    assert (stopped.finish_reason, stopped.meta["stopped_at_step"]) == ("criterion", 1)
    assert cut.finish_reason == "confidence" and max(cut.n_tokens, stopped.n_tokens) < 40
    assert_reported(facts["steps"], stopped)
    assert_as_in_transformers(traces, smol, **JOBS["OPTIONS"])


def test_data_parallel_ranks_with_unequal_work(smol, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    done = python(*torchrun, SCRIPT, "data_parallel", tmp_path)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    traces = [*stepdiv.load(tmp_path / "rank0"), *stepdiv.load(tmp_path / "rank1")]
    assert [trace.prompt for trace in traces] == [JOBS["LIST"], JOBS["COUNT"], JOBS["COUNT"]]
    assert_as_in_transformers(traces, smol, **JOBS["OPTIONS"])


def test_the_manuals_example(smol, tmp_path):
    traces = traces_of("manual", tmp_path)
    assert [trace.sample for trace in traces] == [0, 1, 0, 1]
    assert_as_in_transformers(traces, smol, confidence_k=20)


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
