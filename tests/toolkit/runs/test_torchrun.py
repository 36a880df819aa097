"""Real processes under torchrun, on loopback, and real signals."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import toy
from commands import run, sums, write

import stepdiv

pytestmark = pytest.mark.usefixtures("with_a_tiny_model")

ON_LOOPBACK = Path(__file__).with_name("torchrun_on_loopback.py")
SAMPLED = ("--max-new-tokens", 24, "--temperature", 1, "--batch-size", 2, "--device", "cpu")


def ranks_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return [int(pid) for pid in children.read_text().split()]


@pytest.fixture
def start():
    started = []

    def start(*arguments):
        command = [sys.executable, "-P", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()  # torchrun passes it on
        process.wait()


def summary_of(process):
    output, messages = process.communicate(timeout=600)
    assert process.returncode == 0, messages
    return json.loads(output), messages  # which a second summary would break


def shards():
    return len(list(Path("run").glob("shard-*")))


def wait_for_more_shards(process):
    wanted = shards() + 4
    while shards() < wanted:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def assert_as_if_by_one_process(command):
    run(*command, "-o", "whole")
    for trace, whole in zip(stepdiv.load("run"), stepdiv.load("whole"), strict=True):
        toy.assert_same(trace, whole)
    assert not list(Path("run").glob(".*"))


def test_two_ranks_finish_what_one_process_began(start):
    command = ("score", *write(*sums(30), {"question": ""}), "--batch-size", 2, "--device", "cpu")
    run(*command, "--limit", 4)
    summary, said = summary_of(start(ON_LOOPBACK, "--nproc-per-node=2", "-m", "stepdiv", *command))
    skipped = ["line 31: its question is empty"]
    counts = {"traces": 30, "right": 20, "wrong": 10, "undecided": 0, "cut_off": 0, "no_answer": 0}
    assert summary == {"run": "run", **counts, "skipped": skipped}
    assert said.count("loading tiny on 2 ranks") == said.count("skipped line 31") == 1
    assert_as_if_by_one_process(command)


@pytest.mark.slow
def test_a_run_outlives_kills_and_ctrl_c_with_any_number_of_ranks(start, with_ctrl_c):
    command = ("generate", *write(*sums(300)), *SAMPLED)
    wait_for_more_shards(two := start(ON_LOOPBACK, "--nproc-per-node=2", "-m", "stepdiv", *command))
    with pytest.raises(OSError, match="in use by another command"):
        run(*command)
    for pid in (*ranks_of(two), two.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    two.communicate()

    wait_for_more_shards(one := start("-m", "stepdiv", *command))
    one.send_signal(signal.SIGINT)
    assert "stopped; the same command goes on" in one.communicate()[1]
    assert one.returncode == 130

    wait_for_more_shards(two := start(ON_LOOPBACK, "--nproc-per-node=2", "-m", "stepdiv", *command))
    two.kill()  # which leaves its ranks behind
    assert "torchrun is gone" in two.communicate()[1]

    three = start(ON_LOOPBACK, "--nproc-per-node=3", "-m", "stepdiv", *command)
    wait_for_more_shards(three)
    three.send_signal(signal.SIGINT)
    assert three.communicate()[1].count("stopped; the same command goes on") == 1

    assert shards() < 150
    assert run(*command)["traces"] == 300
    assert_as_if_by_one_process(command)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank(start):
    command = ("generate", *write(*sums(100)), *SAMPLED)
    both = start(ON_LOOPBACK, "--nproc-per-node=2", "--max-restarts=1", "-m", "stepdiv", *command)
    wait_for_more_shards(both)
    os.kill(ranks_of(both)[1], signal.SIGKILL)
    summary, said = summary_of(both)
    assert (summary["traces"], said.count("loading tiny")) == (100, 2)
    assert_as_if_by_one_process(command)


@pytest.mark.slow
def test_two_nodes(start):
    command = ("generate", *write(*sums(100)), *SAMPLED)
    first = start(ON_LOOPBACK, "--nnodes=2", "--node-rank=0", "-m", "stepdiv", *command)
    port = next(int(line) for line in first.stderr if line.strip().isdecimal())
    node = ("--nnodes=2", "--node-rank=1", "--master-addr=127.0.0.1", f"--master-port={port}")
    second = start("-m", "torch.distributed.run", *node, "-m", "stepdiv", *command)
    assert summary_of(first)[0]["traces"] == 100
    assert (second.communicate()[0], second.returncode) == ("", 0)
    assert_as_if_by_one_process(command)
