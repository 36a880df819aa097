"""Traces as one table, with a row for each trace, step or token."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.trace import Trace, as_traces, has_logits

if TYPE_CHECKING:
    import pandas

HEADLINE_STATS = ("entropy", "self_certainty", "logprob")


def identity(trace: Trace) -> dict[str, Any]:
    return {name: getattr(trace, name) for name in ("group", "sample", "answer", "label")}


def _mean(trace: Trace, name: str) -> Any:
    values = (
        np.asarray(trace.tokens[name])[trace.tokens["included"]] if trace.tokens else np.zeros(0)
    )
    values = values if has_logits(trace) else values[~np.isnan(values)]
    return np.mean(values) if len(values) else None


def trace_row(trace: Trace) -> dict[str, Any]:
    """Its facts, its meta, and the mean of every statistic that its tokens and steps share."""
    row = identity(trace) | {"finish_reason": trace.finish_reason, "broken": trace.broken}
    row |= {"tokens": trace.n_tokens, "steps": trace.n_steps}
    row |= {
        name: _mean(trace, name)
        for name in HEADLINE_STATS
        if has_logits(trace) or name in trace.tokens
    } | {"text": trace.text}
    row |= {(f"meta/{key}" if key in row else key): x for key, x in trace.meta.items()}
    for name in trace.tokens:
        if name in trace.steps and name not in (*HEADLINE_STATS, "text") and "/" not in name:
            row[f"tokens/{name}" if name in row else name] = _mean(trace, name)
    return row


def rows_of(traces: Iterable[Trace], by: Any) -> Iterator[list[dict[str, Any]]]:
    """The rows of each trace in turn."""
    if by not in ("trace", "step", "token"):
        raise ValueError(f'by must be "trace", "step" or "token", got {by!r}')
    for i, trace in enumerate(as_traces(traces)):
        if by == "trace":
            yield [trace_row(trace)]
        else:
            columns = trace.to_dict(by)
            rows = (dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True))
            yield [identity(trace) | row | {"trace": i} for row in rows]


def to_pandas(
    traces: Iterable[Trace], by: Literal["trace", "step", "token"] = "trace"
) -> "pandas.DataFrame":
    """
    The table that `stepdiv export` writes. This needs pandas, which the `data` extra installs.

    A trace's row has the means of its statistics, and its meta. A step's or a token's row has the
    columns of `Trace.to_dict`, and in "trace" the position of its trace in `traces`.
    """
    pandas, parts = optional("pandas", "data"), filter(None, rows_of(traces, by))
    # Steps and tokens are packed a trace at a time, since as dicts they take many times the room.
    frames = [*map(pandas.DataFrame, [[row for (row,) in parts]] if by == "trace" else parts)]
    if not any(map(len, frames)):
        return pandas.DataFrame(columns=list(identity(Trace())))
    return pandas.concat(frames, ignore_index=True)
