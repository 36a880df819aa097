"""
The cost of a long reply with the top 20: python bench/long_replies.py [TOKENS ...]

A reply is made up in OpenAI's chat shape, with a step every 32 tokens and a vocabulary of 100,000.
Time is the better of two runs. Memory is the peak that `from_completion` adds to the reply's
own. This needs Linux.
"""

import gc
import os
import sys
import timeit
from typing import Any

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that peak_mb measures the host

import numpy as np
from memory import peak_mb

import stepdiv

K, STEP, VOCABULARY = 20, 32, 100_000


def reply_of(size: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    words = [{"token": f" w{i}", "bytes": [*f" w{i}".encode()]} for i in range(VOCABULARY)]
    logprobs = np.log(np.sort(random.dirichlet([0.3] * (K + 1), size))[:, :0:-1])
    entries = []
    for position, row in enumerate(logprobs):
        named = [words[i] for i in random.integers(VOCABULARY, size=K)]
        if position % STEP == STEP - 1:
            named[0] = {"token": "\n", "bytes": [10]}
        top = [word | {"logprob": x} for word, x in zip(named, row.tolist(), strict=True)]
        entries.append(top[0] | {"top_logprobs": top})
    message = {"content": "".join(entry["token"] for entry in entries[:-2])}  # as at a stop string
    choice = {"message": message, "logprobs": {"content": entries}, "finish_reason": "stop"}
    return {"choices": [choice]}


def measure(size: int) -> None:
    reply, traces = reply_of(size), list[stepdiv.Trace]()
    megabytes = peak_mb(lambda: traces.extend(stepdiv.from_completion(reply)))
    seconds = min(
        timeit.repeat(
            lambda: stepdiv.from_completion(reply),
            "gc.enable()",
            repeat=2,
            number=1,
            globals={"gc": gc},
        )
    )
    print(f"{size} tokens, {traces[0].n_steps} steps: {seconds:.2f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (32_000, 320_000)):
        measure(size)
