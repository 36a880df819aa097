"""Traces of made-up solutions, in which the model is less sure of the digits of a wrong one."""

import functools
import pickle

import numpy as np
import torch
import toy

import stepdiv


@functools.cache
def _made(count, seed):
    random = np.random.default_rng(seed)
    tracker, traces = stepdiv.Tracker(toy.tokenizer(), token_classes=["numbers"]), []
    for i in range(count):
        size, right = int(random.integers(1, 5)), bool(random.random() < 0.6)
        first_error = -1 if right else int(random.integers(size))
        for step in range(size):
            for position, token in enumerate(toy.encode(f"x={random.integers(10)}\n")):
                logits = random.normal(size=300)
                doubted = position == 2 and step == first_error
                logits[token] = random.normal(7 if doubted else 10.5, 0.8)
                tracker.update(torch.tensor(logits[None]).float(), [token])
        (trace,) = tracker.finish()
        trace.group, trace.label, trace.finish_reason = f"{seed}-{i}", right, "stop"
        trace.meta = {"first_error": first_error, "level": i % 2}
        traces.append(trace)
    return pickle.dumps(traces)


def solutions(count=120, seed=0):
    return pickle.loads(_made(count, seed))


def labels(traces):
    return np.array([trace.label for trace in traces])


def with_hidden_states(traces, signal):
    random = np.random.default_rng(len(traces))
    for trace in traces:
        states = random.normal(size=(trace.n_steps, 40)) + signal * trace.label
        trace.steps |= dict.fromkeys(("hidden", "hidden/digits", "hidden/last"), states)
    return traces


def oddities():
    """No token, one token, and one step."""
    classes = {"token_classes": ["numbers"]}
    tracker = stepdiv.Tracker(toy.tokenizer(), **classes)
    tracker.update(torch.zeros(1, 300), [-100])
    short = [toy.track(toy.encode(text), **classes) for text in ("a", "ab 1")]
    for trace in short:
        trace.end("stop")
    return [*tracker.finish(), *short]


def logged(problems, samples=1, seed=0):
    """Lines of a log. A wrong answer's digits are less likely, and wrong answers seldom agree."""
    random, lines = np.random.default_rng(seed), []
    for problem in range(problems):
        ease = random.uniform(0.2, 0.95)
        for sample in range(samples):
            right = random.random() < ease
            answer = problem + 10 + (0 if right else int(random.integers(1, 9)))
            tokens = ["Add", " them", ".\n", "So", " it", " is", f" {answer}"]
            logprobs = -random.exponential(0.3, len(tokens))
            logprobs[-1] = -np.exp(random.normal(-2 if right else 0, 0.9))
            line = {"id": f"p{problem}", "sample": sample, "question": f"{problem} + 10?"}
            lines.append(
                line | {"answer": problem + 10, "tokens": tokens, "logprobs": logprobs.tolist()}
            )
    return lines
