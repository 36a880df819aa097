"""Several ranks, as threads around one store. test_torchrun.py starts real ones."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import sums, write
from torch.distributed import HashStore

import stepdiv
from stepdiv.toolkit.files.problems import read_problems
from stepdiv.toolkit.runs import ranks
from stepdiv.toolkit.runs.run_config import RunConfig
from stepdiv.toolkit.runs.run_loop import RunLoop, Summary

pytestmark = pytest.mark.usefixtures("with_a_tiny_model")


@pytest.fixture(autouse=True)
def with_no_engine(monkeypatch):
    engine = type("Engine", (), {"dtype": "float32"})
    monkeypatch.setattr(RunConfig, "start_engine", lambda config: engine)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setattr(ranks, "_POLL", 0.001)


def traces_of(problems):
    if "p4" in [problem.group for problem in problems]:
        raise ValueError("it is too long")
    return [stepdiv.Trace(group=p.group, meta=p.meta, label=p.group != "p0") for p in problems]


def together(size, work=traces_of, store=None, files=None, folders=None):
    """Each rank's summary or error. All must reach their first batch before any goes on."""
    store, started = store or HashStore(), threading.Barrier(size, timeout=60)

    def one(rank):
        first = [started.wait]

        def in_step(problems):
            while first:
                first.pop()()
            return work(problems)

        class Quick(RunLoop):
            def _load_model(self, run):
                super()._load_model(run)
                return in_step

        read = partial(read_problems, files[rank] if files else "in.jsonl", {}, scoring=True)
        team = ranks.TorchrunRanks(store, rank, size)
        with team.heartbeat():
            loop = Quick(RunConfig("tiny", device="cpu"), 2, team, print, lambda done, total: None)
            return loop.fill(Path(folders[rank] if folders else "run"), read)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(one, rank) for rank in range(size)]
    return [future.exception() or future.result() for future in futures]


def test_a_failure_stops_all_and_another_number_of_ranks_goes_on():
    write(*sums(40), {"question": ""})
    made, store = [], HashStore()

    def work(problems):
        made.extend(trace.group for trace in traces_of(problems))
        return traces_of(problems)

    def failing(problems):
        if problems[0].group == "p10":
            raise RuntimeError("the device fell off")
        return work(problems)

    assert "the device fell off" in str(together(2, failing, store)[0])
    assert 0 < len(stepdiv.load("run")) < 39
    write(*sums(60), {"question": ""})
    # torchrun's restarts keep the store.
    skipped = ["line 61: its question is empty", "line 5: it is too long"]
    assert together(3, work, store) == [
        Summary(59, 58, 1, undecided=0, cut_off=0, no_answer=59, skipped=skipped),
        None,
        None,
    ]
    expected = [f"p{i}" for i in range(60) if i != 4]
    assert sorted(made) == sorted(trace.group for trace in stepdiv.load("run")) == sorted(expected)
    assert not list(Path("run").glob(".*"))


def test_machines_that_differ_are_refused():
    write(*sums(4))
    shutil.copy("in.jsonl", "other.jsonl")
    for error in together(2, folders=["run", "elsewhere"]):
        assert "a file system that all the machines share" in str(error)
    write(*sums(3))
    for error in together(2, files=["in.jsonl", "other.jsonl"]):
        assert "another rank has checksum of the rows=" in str(error)
    assert not Path("run").exists()


def test_rank_0_waits_for_a_slow_rank_but_not_for_a_dead_one(monkeypatch):
    monkeypatch.setattr(ranks, "_SILENCE", 0)
    store = HashStore()
    with ThreadPoolExecutor(2) as pool:
        leader, other = pool.map(lambda rank: ranks.TorchrunRanks(store, rank, 2), range(2))
    polls = []

    def slow():
        polls.append(other.add("beats/1", 1))
        if len(polls) == 5:
            other.gather("first", "late")

    other.add("beats/1", 1)
    assert leader.gather("first", "early", slow) == ["early", "late"]
    with pytest.raises(TimeoutError, match="rank 1 has been silent"):
        leader.gather("second", "early")


def test_each_rank_gets_a_device_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    team = ranks.TorchrunRanks(HashStore(), 0, 1)
    assert [team.device(asked) for asked in (None, "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(ValueError, match="would put 2 ranks on one device"):
        team.device("cuda:0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="3 ranks and 2 of type cuda"):
        team.device(None)
