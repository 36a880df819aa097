"""
Scores responses with four more step distributions, none of which depends on a step's wording.

    python bench/step_distributions.py MODEL FILE FOLDER [--limit N] [--run RUN]

FILE has labelled responses, as for `stepdiv score`, or the problems that RUN has solved. FOLDER
gets a file for each trace, so the command goes on after a stop. compare_distributions.py says what
the divergences are worth.

    sorted      the 20 largest probabilities in order, and the rest
    histogram   the probability mass in bins of log-probability
    not_taken   the distribution without the drawn token, weighted by what is left of it
    candidates  after an answer cue, the distribution over the options' letters, or over the last
                few numbers that the response mentions
"""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import stepdiv
from stepdiv.core.ops import MEASURES
from stepdiv.core.scoring import evaluating, teacher_force, tokenize
from stepdiv.core.scoring.tree_attention import tree_inputs
from stepdiv.hosts.loading import load_model
from stepdiv.toolkit.files.problems import read_problems
from stepdiv.toolkit.runs.pipeline import messages_for
from stepdiv.toolkit.runs.run_config import RunConfig

EDGES = -torch.tensor([12, 9, 7, 5, 4, 3, 2, 1.4, 0.9, 0.5, 0.2, 0.05, 0.01])
CUE, MOST_CANDIDATES = "\nThe answer is", 6


def of_tokens(logits, tokens):
    """For each distribution, a row for each token."""
    logs = logits.float().log_softmax(-1)
    p = logs.exp()
    top = p.topk(20).values
    bins = torch.zeros(len(p), len(EDGES) + 1).scatter_add_(1, torch.bucketize(logs, EDGES), p)
    return {
        "sorted": torch.cat([top, (1 - top.sum(1, keepdim=True)).clamp(min=0)], 1),
        "histogram": bins,
        "not_taken": p.scatter_(1, tokens[:, None], 0),
    }


def over_candidates(forced, tokenizer, trace, letters):
    """[S, candidates], from one pass over the cache in which the candidates share each cue."""
    numbers = [*dict.fromkeys(reversed(re.findall(r"\d{1,6}", trace.text)))][:MOST_CANDIDATES]
    cue = tokenizer.encode(CUE + " " * (not letters), add_special_tokens=False)
    spellings = [f" {x}" for x in letters] or [f"{x}." for x in numbers] or ["0."]
    candidates = [tuple(tokenizer.encode(x, add_special_tokens=False)) for x in spellings]
    cached, row, paths, picks = forced.cache.get_seq_length(), [], [], []
    for step, end in enumerate(trace.steps["start"] + trace.steps["length"]):
        places, seen = {(): len(row) + len(cue) - 1}, [*range(len(trace.prompt_ids) + end)]
        seen += range(cached + len(row), cached + len(row) + len(cue))
        row += cue
        paths.append(seen)
        for start in sorted({ids[:n] for ids in candidates for n in range(1, len(ids))}):
            places[start] = len(row)
            row.append(start[-1])
            paths.append(seen + [cached + places[start[: n + 1]] for n in range(len(start))])
        for c, ids in enumerate(candidates):
            picks += [(step, c, places[ids[:n]], token) for n, token in enumerate(ids)]
    inputs = tree_inputs(forced.split.model, [row], [paths], cached)
    (states,) = forced.split.body(**inputs, cache=forced.cache).final
    step, candidate, place, token = torch.tensor(picks).T
    used, place = place.unique(return_inverse=True)
    logprobs = forced.split.head(states[used]).float().log_softmax(-1)[place, token]
    sums = torch.zeros(trace.n_steps, len(candidates))
    return sums.index_put_((step, candidate), logprobs, accumulate=True).softmax(-1)


def trace_of(model, tokenizer, problem, prompt):
    text = tokenize(tokenizer, prompt, problem.response, {})
    forced = teacher_force(model, [text.prompt], [text.response], keep_cache=True)
    logits, tokens = forced.split.head(forced.predicting[0]), torch.tensor(text.response)
    rule = "line" if text.steps is None else "given"
    tracker = stepdiv.Tracker(tokenizer, steps=rule, token_classes=["numbers"], eos_token_id=[])
    for t in range(len(tokens)):
        tracker.update(logits[t : t + 1], tokens[t : t + 1], new_step=[t in (text.steps or ())])
    (trace,) = tracker.finish(prompts=[text.prompt])
    step = torch.from_numpy(trace.tokens["step"])
    by_step = {
        name: torch.zeros(trace.n_steps, rows.shape[1]).index_add_(0, step, rows)
        for name, rows in of_tokens(logits, tokens).items()
    }
    by_step["candidates"] = over_candidates(forced, tokenizer, trace, problem.grader.options)
    for name, sums in by_step.items():
        logs = sums.clamp(min=2.0**-126).log()
        for table, q in ((trace.csd, logs[1:]), (trace.sfc, logs[-1:].expand_as(logs[1:]))):
            found = stepdiv.divergences(logs[:-1], q)
            table |= {f"{name}/{x}": getattr(found, x).numpy() for x in MEASURES}
    grade = problem.grader(trace.answer_text)
    trace.group, trace.meta, trace.answer = problem.group, problem.meta, grade.answer
    trace.label = grade.correct if problem.correct is None else problem.correct
    trace.finish_reason = problem.meta.get("finish_reason")
    return trace


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "file", "folder", "--run"):
        parser.add_argument(name)
    parser.add_argument("--limit", type=int)
    given = parser.parse_args()
    problems = read_problems(given.file, {}, scoring=not given.run).problems
    texts = [(problem, messages_for(problem, RunConfig(""))) for problem in problems]
    if given.run:
        by_group, texts = {problem.group: problem for problem in problems}, []
        for trace in stepdiv.load(given.run):
            meta = {"finish_reason": trace.finish_reason}
            problem = replace(by_group[trace.group], response=trace.token_ids, meta=meta)
            texts.append((problem, trace.prompt_ids))
    model, tokenizer = load_model(given.model, "cpu", "bfloat16")
    Path(given.folder).mkdir(parents=True, exist_ok=True)
    with evaluating(model):
        # Files are often sorted by label, so a part of one is a random part.
        for i in np.random.default_rng(0).permutation(len(texts))[: given.limit]:
            if not (path := Path(given.folder, f"{i:05}.safetensors")).exists():
                stepdiv.save(trace_of(model, tokenizer, *texts[i]), path)
