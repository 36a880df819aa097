"""Joins the traces of a conversation's turns."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepdiv.core.trace.request_settings import OF_THE_REQUEST, QUESTION_START
from stepdiv.core.trace.spans import offsets
from stepdiv.core.trace.storage import as_traces
from stepdiv.core.trace.trace import Columns, Trace

_OF_THE_FIRST_PROMPT = ("earlier_turns", QUESTION_START)


def _end_to_end(tables: list[Columns]) -> Columns:
    return {
        name: [text for table in tables for text in table[name]]
        if isinstance(values, list)
        else np.concatenate([table[name] for table in tables])
        for name, values in tables[0].items()
    }


def _unknown(table: Columns, length: int) -> Columns:
    return {name: np.full((length, *x.shape[1:]), np.nan, x.dtype) for name, x in table.items()}


def _make(trace: Trace) -> dict[str, Any]:
    may_differ = (*OF_THE_REQUEST, QUESTION_START)
    settings = {name: x for name, x in trace.settings.items() if name not in may_differ}
    columns = {"offset", "broken", *trace.tokens, *trace.steps, *trace.csd, *trace.sfc}
    return settings | {"columns": columns}


def join(traces: Iterable[Trace]) -> Trace:
    """
    One trace from those of a conversation's turns, with `steps["turn"]` counting them.

    Traces do not keep their steps' distributions. So CSD is NaN where one turn meets the next, and
    SFC is NaN before the last turn; `score`, given the messages, computes both. The prompt is the
    first turn's, and the answer, label and finish reason are the last turn's. But if an earlier
    turn was cut off, the whole ends as that did, and so has no confidence.
    """
    given = as_traces(traces)
    if not given:
        raise ValueError("there are no traces to join")
    for i, trace in enumerate(given):
        first, own = _make(given[0]), _make(trace)
        if different := [name for name in first | own if first.get(name) != own.get(name)]:
            raise ValueError(f"traces 0 and {i} cannot be joined: they differ in {different[0]}")
    parts = [trace for trace in given if trace.n_steps] or given[:1]
    tokens, steps, csd = [], [], []
    n_tokens = n_steps = n_turns = size = 0
    for part in parts:
        tokens.append(
            part.tokens | {"step": part.tokens["step"] + n_steps, "offset": offsets(part) + size}
        )
        starts, turns = part.steps["start"] + n_tokens, part.steps["turn"] + n_turns
        steps.append(part.steps | {"start": starts, "turn": turns})
        csd += [part.csd, _unknown(part.csd, 1)]
        n_tokens, n_steps = n_tokens + part.n_tokens, n_steps + part.n_steps
        n_turns, size = turns.max(initial=0) + 1, size + len(part.text)
    if any("broken" in table for table in tokens):
        tokens = [{"broken": np.zeros(len(table["step"]), bool)} | table for table in tokens]
    last, text = parts[-1], "".join(part.text for part in parts)
    settings = {name: x for name, x in last.settings.items() if name not in _OF_THE_FIRST_PROMPT}
    settings |= {name: x for name, x in given[0].settings.items() if name in _OF_THE_FIRST_PROMPT}
    joined = dataclasses.replace(
        given[-1],
        text=text,
        answer_start=len(text) - len(given[-1].answer_text),
        token_ids=np.concatenate([part.token_ids for part in parts]),
        prompt=given[0].prompt,
        prompt_ids=given[0].prompt_ids.copy(),
        tokens=_end_to_end(tokens),
        steps=_end_to_end(steps),
        csd=_end_to_end(csd[:-1]),
        sfc=_end_to_end([_unknown(last.sfc, n_steps - last.n_steps), last.sfc]),
        sfc_missing=last.sfc_missing,
        settings=copy.deepcopy(settings),
        meta=copy.deepcopy({key: x for trace in given for key, x in trace.meta.items()}),
    )
    if reasons := [trace.finish_reason for trace in given[:-1] if trace.cut_off]:
        interrupted = "interrupted" in (*reasons, joined.finish_reason)
        joined.end("interrupted" if interrupted else reasons[0])
    return joined
