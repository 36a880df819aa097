"""One process: what stops a run, what it goes on from, and what it refuses."""

import errno
import inspect
import json
import os
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import real
import torch
import toy
from commands import run, save_model, sums, write

import stepdiv
from stepdiv.cli import run_commands
from stepdiv.hosts import loading as models
from stepdiv.toolkit.runs import engine_transformers, lock
from stepdiv.toolkit.runs.batching import AdaptiveBatcher, split_into_batches
from stepdiv.toolkit.runs.fingerprint import checksums
from stepdiv.toolkit.runs.pipeline import Pipeline
from stepdiv.toolkit.runs.ranks import Ranks
from stepdiv.toolkit.runs.run_config import RunConfig

pytestmark = pytest.mark.usefixtures("with_a_tiny_model")

SHORT = ("--max-new-tokens", 3)

# A new option of `generate` must join one of these.
REFUSED = {
    "model": ("../other",),
    "max_new_tokens": (4,),
    "dtype": ("bfloat16",),
    "system": ("Be brief.",),
    "instruction": ("Think.",),
    "template_arg": ("enable_thinking=false",),
    "temperature": (0.5,),
    "top_p": (0.5,),
    "top_k": (5,),
    "seed": (1,),
    "steps": (4,),
    "token_class": ("words",),
    "exclude": ("<<", ">>"),
    "thinking": ("((", "))"),
    "grader": ("operator:eq",),
    "confidence_k": (5,),
    "answer_probe": (),
    "hidden_states": (),
    "engine": ("vllm",),
}
SEEN_IN_THE_ROWS = {"file", "split", "limit", "samples"} | {
    f"{role}_column" for role in ("question", "answer", "id", "options")
}
OF_SETTLING = {"until_settled", "classifier_file", "check_settings"}
OF_A_SERVER = {"base_url", "top_logprobs"}
OF_NO_TRACE = {"output", "json", "batch_size", "device", "sfc_memory_mb", "concurrency", "retries"}
OF_NO_TRACE |= {"device_map"}


def keys(folder="run"):
    return [trace.group for trace in stepdiv.load(folder)]


def test_every_setting_that_changes_a_trace_is_refused_by_name():
    options = set(inspect.signature(run_commands.generate).parameters)
    assert options == {
        *REFUSED,
        *SEEN_IN_THE_ROWS,
        *OF_NO_TRACE,
        "engine_arg",
        *OF_A_SERVER,
        *OF_SETTLING,
    }
    command = ("generate", *write(*sums(2)), *SHORT, "--samples", 2)
    run(*command, "--limit", 1)
    for name, values in REFUSED.items():
        with pytest.raises(ValueError, match=f"made with {name.removesuffix('_arg')}.*, and this"):
            run(*command, f"--{name.replace('_', '-')}", *values)
    with pytest.raises(ValueError, match="command='generate'"):
        run("score", *write(*sums(2)))
    assert run(*command, "--batch-size", 1, "--sfc-memory-mb", 5, "--device", "cpu")["traces"] == 4


def test_another_model_under_the_same_name_is_refused(monkeypatch):
    command = ("score", *write(*sums(2)))
    run(*command, "--limit", 1)
    save_model(seed=1)
    with pytest.raises(ValueError, match=r"made with model\.safetensors='\d+ bytes, checksum"):
        run(*command, "--limit", 1)
    save_model()
    Path("tiny/chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ValueError, match=r"chat_template\.jinja=None"):
        run(*command)
    Path("tiny/chat_template.jinja").unlink()
    load = models.load_model  # on a GPU, "auto" is the checkpoint's dtype
    monkeypatch.setattr(models, "load_model", lambda name, *rest: load(name, "cpu", "bfloat16"))
    with pytest.raises(ValueError, match="dtype='float32', and this command has dtype='bfloat16'"):
        run(*command)
    assert keys() == ["p0"]


def test_a_model_from_the_hub_has_checksums():
    real.load()
    assert {"model.safetensors", "tokenizer.json"} < set(checksums(RunConfig(real.SMOL)))


def test_rows_may_be_added_moved_and_removed_but_not_changed():
    a, b, c = sums(3)
    run("score", *write(a, b))
    for rows, complaint in [
        ((a, b | {"answer": 9}), r"line 2 has changed .* \(its reference\)"),
        ((a | {"response": "No."}, b), r"line 1 has changed .* \(its response or label\)"),
    ]:
        for limit in ((), ("--limit", 1)):
            with pytest.raises(ValueError, match=complaint):
                run("score", *write(*rows), *limit)
    assert run("score", *write(a, b), "--limit", 1)["traces"] == 2
    assert run("score", *write(c, b, a))["traces"] == 3
    with pytest.warns(UserWarning, match="sample 0 of problem 'p1'.* row is gone"):
        assert run("score", *write(a, *sums(4)[2:]))["traces"] == 4


def test_a_models_folder_may_be_spelled_another_way():
    run("score", *write(*sums(1)))
    assert run("score", *write(*sums(2)), "--model", "./tiny/")["traces"] == 2


def test_samples_may_be_added():
    command = ("generate", *write(*sums(2)), *SHORT, "--samples")
    assert [run(*command, n)["traces"] for n in (2, 3)] == [4, 6]
    with pytest.warns(UserWarning, match="--samples is lower"):
        assert run(*command, 2)["traces"] == 6


def test_a_run_of_format_version_1_goes_on(monkeypatch):
    shutil.copytree(Path(__file__).parent / "files" / "run-v1", "run")
    (old,), loaded = stepdiv.load("run"), models.load_model("tiny")
    monkeypatch.setattr(models, "load_model", lambda *arguments: loaded)
    row = {"id": "p", "question": "2+2?", "response": old.text, "answer": 4}
    run("score", *write(row, *sums(2)), "--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert keys() == ["p", "p0", "p1"]
    toy.assert_same(stepdiv.load("run")[0], old)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_stop_in_the_middle_of_a_write_loses_and_repeats_nothing(error, monkeypatch):
    command = ("generate", *write(*sums(5)), *SHORT, "--temperature", 1, "--batch-size", 2)
    run(*command, "-o", "whole")

    def fsync(descriptor):
        if list(Path("run").glob("shard-*")):
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        if isinstance(error, OSError):
            with pytest.raises(OSError, match="cannot save a batch in run: No space left"):
                run(*command)
        else:
            assert "the same command goes on" in run(*command, code=130)
    assert keys() == ["p0", "p1"]
    Path("run/.0123456789abcdef.partial").write_text("of a process that was killed")
    run(*command)
    assert not list(Path("run").glob(".*"))
    for resumed, whole in zip(stepdiv.load("run"), stepdiv.load("whole"), strict=True):
        toy.assert_same(resumed, whole)


def test_a_second_command_is_kept_out_while_any_rank_of_the_first_lives():
    command, folder = ("score", *write(*sums(1))), Path("run")
    folder.mkdir()
    leader = lock.holding(folder, Ranks())
    leader.__enter__()
    (name,) = os.listdir(folder)
    with lock.holding(folder, Mock(rank=1, broadcast=lambda *arguments: name)):
        for _ in ("with rank 0", "without it"):
            with pytest.raises(OSError, match=f"in use by another command.*-pid{os.getpid()}-"):
                run(*command)
            leader.__exit__(None, None, None)
    (folder / ".stepdiv-lock").write_text("of a process that was killed")
    assert run(*command)["traces"] == 1
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_locks_is_used_with_a_warning(code, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    with pytest.warns(UserWarning, match="cannot be locked"):
        assert run("score", *write(*sums(1)))["traces"] == 1
    assert not list(Path("run").glob(".*"))


def test_a_command_that_made_nothing_leaves_nothing():
    with pytest.raises(OSError, match="cannot load the model"):
        run("score", *write(*sums(1)), "--model", ".")
    assert not Path("run").exists()
    with pytest.raises(ValueError, match="not a stepdiv run folder"):
        run("score", *write(*sums(1)), "-o", "tiny")
    assert not list(Path("tiny").glob(".*"))


def test_a_lack_of_memory_halves_the_batch(monkeypatch):
    score, sizes = Pipeline.__call__, []

    def within_memory(self, problems):
        sizes.append(len(problems))
        if len(problems) > 2:
            raise torch.OutOfMemoryError
        if "p7" in [problem.group for problem in problems]:
            torch.empty(1 << 60, dtype=torch.uint8)
        return score(self, problems)

    monkeypatch.setattr(Pipeline, "__call__", within_memory)
    with pytest.warns(UserWarning, match="ran out of memory; going on with"):
        result = run("score", *write(*sums(8)), "--batch-size", 4)
    assert sizes == [4, 2, 2, 2, 2, 1, 1]
    assert result["skipped"] == ["line 8: it runs out of memory, even by itself"]
    assert keys() == [f"p{i}" for i in range(7)]


@pytest.mark.filterwarnings("ignore:a batch of")
def test_a_failed_batch_is_freed_and_the_size_comes_back():
    held, sizes = weakref.WeakSet(), []

    def work(problems):
        assert not held
        held.add(cache := torch.zeros(1))
        sizes.append(len(problems))
        if len(sizes) == 1:
            raise torch.OutOfMemoryError(cache.shape)
        return problems

    batcher = AdaptiveBatcher(work, [SimpleNamespace(place="")] * 20, 4)
    done = [
        place
        for batch in split_into_batches(range(20), 4)
        for places, _ in batcher(batch)
        for place in places
    ]
    assert (done, sizes) == (list(range(20)), [4, *[2] * 8, 4])
    with pytest.raises(RuntimeError, match="size"):
        next(AdaptiveBatcher(lambda problems: torch.ones(2) @ torch.ones(3), [None], 1)([0]))


def test_what_is_left_is_cut_where_a_whole_run_would_be():
    assert split_into_batches([1, 4, 5, 6, 7, 10, 11, 14, 15], 4) == [
        [1],
        [4, 5, 6, 7],
        [10, 11, 14, 15],
    ]


def test_another_engine_shares_the_grading_and_is_refused_what_it_cannot_serve(monkeypatch):
    def load(config):
        inner = engine_transformers.load(config)
        return SimpleNamespace(**vars(inner) | {"model": None, "generate": inner.generate})

    monkeypatch.setitem(sys.modules, "stepdiv.toolkit.runs.engine_vllm", SimpleNamespace(load=load))
    command = ("generate", *write(*sums(2)), *SHORT, "--engine", "vllm")
    run(*command, "--engine-arg", "max_model_len=99", "--limit", 1)
    assert json.loads(Path("run/manifest.json").read_text())["settings"]["engine"] == "vllm"
    for more, complaint in [
        ((), "max_model_len=99, and"),
        (("--answer-probe",), "vllm cannot serve --answer-probe"),
        (("--engine", "other"), "takes transformers or vllm"),
        (("--engine", "transformers", "--engine-arg", "a=1"), "transformers takes none"),
        (("--engine-arg", "a"), "--engine-arg takes KEY=VALUE"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            run(*command, *more)
    result = run(*command, "--engine-arg", "max_model_len=99", "--engine-arg", "max_num_seqs=2")
    assert result["traces"] == result["right"] + result["wrong"] == 2


def test_a_mended_or_inserted_row_repeats_no_other():
    a, b = ({"question": "q", "response": f"It is {n}", "answer": 5} for n in (5, 6))
    assert run("score", *write(a | {"response": ""}, b))["traces"] == 1
    for _ in range(2):
        assert run("score", *write(a | {"question": "other"}, a, b))["traces"] == 3
    found = {(t.meta["question"], t.text): (t.group, t.sample) for t in stepdiv.load("run")}
    assert found == {
        ("q", "It is 6"): ("2", 0),
        ("q", "It is 5"): ("2", 1),
        ("other", "It is 5"): ("1", 0),
    }


@pytest.mark.parametrize("gone", [0, 1, 2])
@pytest.mark.parametrize("named", [False, True])
def test_a_removed_row_is_noticed(gone, named):
    rows = [{k: x for k, x in row.items() if named or k != "id"} for row in sums(3)]
    run("score", *write(*rows))
    with pytest.warns(UserWarning, match="holds 1 traces that this command would not make"):
        assert run("score", *write(*rows[:gone], *rows[gone + 1 :]))["traces"] == 3


def test_scan_can_be_repeated_and_reads_a_shard_only_when_it_gets_there():
    run("score", *write(*sums(3)))
    traces = stepdiv.scan("run")
    assert [t.group for t in traces] == [t.group for t in traces] == ["p0", "p1", "p2"]
    max(Path("run").glob("shard-*")).write_bytes(b"")
    reading = iter(traces)
    assert next(reading).group == "p0"
    with pytest.raises(ValueError, match="shard-"):
        list(reading)


def test_a_copied_shard_loads_once():
    run("score", *write(*sums(2)))
    shard = next(Path("run").glob("shard-*"))
    shutil.copy(shard, shard.with_stem(f"{shard.stem} copy"))
    with pytest.warns(UserWarning, match=f"copy.safetensors is a copy of {shard.name}"):
        assert keys() == ["p0", "p1"] and run("score", *write(*sums(2)))["traces"] == 2


def test_a_run_by_the_first_sentence_rule_does_not_go_on_by_the_second():
    run("score", *write(*sums(2)), "--steps", "sentence", "--limit", 1)
    manifest = json.loads(Path("run/manifest.json").read_text())
    del manifest["settings"]["steps_version"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="steps_version=None"):
        run("score", *write(*sums(2)), "--steps", "sentence")


def test_a_credential_in_a_row_is_not_stored_and_the_run_still_resumes():
    rows = [
        row | {"headers": {"Authorization": "Bearer made-up-9f3k2"}, "level": 3} for row in sums(3)
    ]
    run("score", *write(*rows), "--limit", 2)
    assert run("score", *write(*rows))["traces"] == 3
    assert [trace.meta["level"] for trace in stepdiv.load("run")] == [3] * 3
    assert not any(b"made-up" in path.read_bytes() for path in Path("run").iterdir())
