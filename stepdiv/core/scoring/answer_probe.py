"""After each step, asks the model for its answer, and watches whether that answer drifts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepdiv.core.ops.divergence import divergences
from stepdiv.core.ops.layout import MEASURES
from stepdiv.core.ops.stats import token_stats
from stepdiv.core.scoring.branches import Branch, branch_states
from stepdiv.core.scoring.forward import SplitModel
from stepdiv.core.scoring.teacher_forcing import LOGITS_AT_ONCE
from stepdiv.core.trace.trace import Trace

CUE = "The answer is: "
_LONGEST_ANSWER = 16  # tokens


def _cue_and_answer(tokenizer: Any, cue: str, answer: str | None) -> tuple[list[int], list[int]]:
    """The cue's last space may be part of the answer's first token."""
    alone, whole = (
        tokenizer.encode(cue + x, add_special_tokens=False) for x in ("", answer or "0")
    )
    shared = next(n for n in range(len(whole) - 1, -1, -1) if whole[:n] == alone[:n]) or 1
    return whole[:shared], whole[shared:][:_LONGEST_ANSWER]


def _plan(tokenizer: Any, trace: Trace, cue: str) -> list[tuple[Branch, list[int]]]:
    """A branch before the first step and after each, with the answer that is scored at its end."""
    variants = [_cue_and_answer(tokenizer, start + cue, trace.answer) for start in ("", "\n")]
    spoken = np.flatnonzero(
        np.logical_and([*map(bool, trace.tokens["text"])], trace.tokens["included"])
    )
    plan = []
    for end in (0, *(trace.steps["start"] + trace.steps["length"])):
        # The branch leaves out end tokens, and whatever else the model did not say.
        after = int(spoken[spoken < end].max(initial=-1)) + 1
        midline = after > 0 and not trace.tokens["text"][after - 1].endswith("\n")
        lead, answer = variants[midline]
        plan.append((Branch(after, lead + answer[:-1]), answer))
    return plan


def _read(split: SplitModel, trace: Trace, states: list[Tensor], answers: list[list[int]]) -> None:
    width, temperature = trace.settings.get("width"), trace.settings["temperature"]

    def logits(of: Tensor) -> Tensor:
        return split.head(of)[:, :width]

    ends = [own[-len(answer) :] for own, answer in zip(states, answers, strict=True)]
    chunk = max(1, LOGITS_AT_ONCE // split.width)
    ids = torch.tensor([i for answer in answers for i in answer]).split(chunk)
    parts = zip(torch.cat(ends).split(chunk), ids, strict=True)
    stats = [token_stats(logits(x), tokens, temperature=temperature) for x, tokens in parts]
    firsts = np.cumsum([0, *map(len, answers)])[:-1]

    def gathered(name: str) -> Any:
        return torch.cat([getattr(part, name) for part in stats]).cpu().numpy()

    logprob = np.add.reduceat(gathered("logprob"), firsts)
    if trace.answer is None:
        logprob[:] = np.nan
    trace.steps["answer/logprob"], trace.steps["answer/logprob_before"] = logprob[1:], logprob[:-1]
    for name in ("entropy", "margin"):
        trace.steps[f"answer/{name}"] = gathered(name)[firsts[1:]]

    openers = torch.stack([own[0] for own in ends])[1:]
    to_next, to_last = [], []
    for start in range(0, max(len(openers) - 1, 1), chunk):
        rows = logits(torch.cat([openers[start : start + chunk + 1], openers[-1:]]))
        rows = rows if temperature == 1 else rows.float() / temperature
        to_next.append(divergences(rows[:-2], rows[1:-1]))
        to_last.append(divergences(rows[:-2], rows[-1:].expand_as(rows[:-2])))
    for table, results in ((trace.csd, to_next), (trace.sfc, to_last)):
        for name in MEASURES if table else ():
            table[f"answer/{name}"] = torch.cat([getattr(r, name) for r in results]).cpu().numpy()


def probe_answers(
    split: SplitModel, tokenizer: Any, cache: Any, traces: Sequence[Trace], cue: str
) -> None:
    """Add the "answer/…" columns. The answer that is scored is `trace.answer`, the model's own."""
    plans = [_plan(tokenizer, trace, cue) for trace in traces]
    states = branch_states(split, cache, traces, [[branch for branch, _ in p] for p in plans])
    for trace, own, plan in zip(traces, states, plans, strict=True):
        _read(split, trace, own, [answer for _, answer in plan])
        trace.settings["answer_probe"] = cue
