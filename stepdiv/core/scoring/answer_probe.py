"""After each step, asks the model for its answer, and watches whether that answer drifts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops.divergence import divergences
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.stats import token_stats
from stepdiv.core.scoring.prefill import cache_argument
from stepdiv.core.scoring.split_model import SplitModel
from stepdiv.core.scoring.teacher_forcing import ForcedPass, teacher_force
from stepdiv.core.scoring.tokenization import Tokenized
from stepdiv.core.scoring.tree_attention import takes_a_tree, tree_inputs
from stepdiv.core.trace.trace import Trace

CUE = "The answer is: "
_LONGEST_ANSWER = 16  # tokens
_BRANCHES_AT_ONCE = 32


class _Branch(NamedTuple):
    """A cue and an answer, appended partway through a response."""

    after: int
    """How many of the response's tokens come before it."""
    ids: list[int]
    """Without the answer's last token, from which nothing is predicted."""
    answer: list[int]


def _cue_and_answer(tokenizer: Any, cue: str, answer: str | None) -> tuple[list[int], list[int]]:
    """The cue's last space may be part of the answer's first token."""
    alone, whole = (
        tokenizer.encode(cue + x, add_special_tokens=False) for x in ("", answer or "0")
    )
    shared = next(n for n in range(len(whole) - 1, -1, -1) if whole[:n] == alone[:n]) or 1
    return whole[:shared], whole[shared:][:_LONGEST_ANSWER]


def _branches(tokenizer: Any, trace: Trace, cue: str) -> Iterator[_Branch]:
    """One before the first step, and one after each."""
    variants = [_cue_and_answer(tokenizer, start + cue, trace.answer) for start in ("", "\n")]
    spoken = np.flatnonzero(
        np.logical_and([*map(bool, trace.tokens["text"])], trace.tokens["included"])
    )
    for end in (0, *(trace.steps["start"] + trace.steps["length"])):
        # The branch leaves out end tokens, and whatever else the model did not say.
        after = int(spoken[spoken < end].max(initial=-1)) + 1
        midline = after > 0 and not trace.tokens["text"][after - 1].endswith("\n")
        lead, answer = variants[midline]
        yield _Branch(after, lead + answer[:-1], answer)


def _over_the_cache(
    forced: ForcedPass, traces: Sequence[Trace], branches: Sequence[Sequence[_Branch]]
) -> list[list[Tensor]]:
    """Each branch's final states, from one pass in which it sees its own prefix and itself."""
    model, cached = forced.split.model, forced.cache.get_seq_length()
    rows: list[list[int]] = [[] for _ in traces]
    paths: list[list[Any]] = [[] for _ in traces]
    for trace, own, row, places in zip(traces, branches, rows, paths, strict=True):
        for after, ids, _ in own:
            start = cached + len(row)
            places.append(np.r_[: len(trace.prompt_ids) + after, start : start + len(ids)])
            row += ids
    inputs = tree_inputs(model, rows, paths, cached) | cache_argument(model, forced.cache)
    states = forced.split.body(**inputs)
    forced.cache.crop(-states.final.shape[1])
    return [
        list(final[: len(row)].split([len(branch.ids) for branch in own]))
        for final, row, own in zip(states.final, rows, branches, strict=True)
    ]


def _from_the_start(model: Any, text: Tokenized, branch: _Branch) -> Tensor:
    prompt, response = text.through(branch.after)
    (final,) = teacher_force(model, [prompt], [response + branch.ids]).final
    return final[-len(branch.ids) :].clone()


def _add_columns(
    split: SplitModel, trace: Trace, states: list[Tensor], answers: list[list[int]]
) -> None:
    width, temperature = trace.settings.get("width"), trace.settings["temperature"]
    predicting = [own[-len(answer) :] for own, answer in zip(states, answers, strict=True)]
    ids = torch.tensor([i for answer in answers for i in answer])
    stats = [
        token_stats(logits[:, :width], ids[chunk], temperature=temperature)
        for chunk, logits in split.logits(torch.cat(predicting))
    ]

    def joined(chunks: list[Any], name: str) -> Any:
        return torch.cat([getattr(chunk, name) for chunk in chunks]).cpu().numpy()

    firsts = np.cumsum([0, *map(len, answers)])[:-1]
    logprob = np.add.reduceat(joined(stats, "logprob"), firsts)
    if trace.answer is None:
        logprob[:] = np.nan
    trace.steps["answer/logprob"], trace.steps["answer/logprob_before"] = logprob[1:], logprob[:-1]
    for name in ("entropy", "margin"):
        trace.steps[f"answer/{name}"] = joined(stats, name)[firsts[1:]]

    # The distributions of the answer's first token: after each step, against the next and the last.
    openers = torch.stack([own[0] for own in predicting])
    last = split.head(openers[-1:])[:, :width]
    to_next, to_last, before = [], [], last[:0]
    for _, logits in split.logits(openers):
        rows = torch.cat([before, logits[:, :width]])
        p, before = rows[:-1], rows[-1:]
        to_next.append(divergences(p, rows[1:], temperature=temperature))
        to_last.append(divergences(p, last.expand_as(p), temperature=temperature))
    for table, results in ((trace.csd, to_next), (trace.sfc, to_last)):
        for name in MEASURES if table else ():
            table[f"answer/{name}"] = joined(results, name)[1:]  # less the one before any step


def probe_answers(
    forced: ForcedPass,
    tokenizer: Any,
    texts: Sequence[Tokenized],
    traces: Sequence[Trace],
    cue: str,
) -> None:
    """Add the "answer/…" columns. The answer that is scored is `trace.answer`, the model's own."""
    model, branches = forced.split.model, [list(_branches(tokenizer, t, cue)) for t in traces]
    states: list[list[Tensor]] = [[] for _ in traces]
    if takes_a_tree(model, forced.cache):
        for start in range(0, max(map(len, branches)), _BRANCHES_AT_ONCE):
            some = [own[start : start + _BRANCHES_AT_ONCE] for own in branches]
            for found, more in zip(states, _over_the_cache(forced, traces, some), strict=True):
                found += more
    for text, trace, found, own in zip(texts, traces, states, branches, strict=True):
        found = found or [_from_the_start(model, text, branch) for branch in own]
        _add_columns(forced.split, trace, found, [branch.answer for branch in own])
        trace.settings["answer_probe"] = cue
