"""Traces as one table, with a row for each trace, step or token."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, groupby, repeat
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.trace import Trace, has_logits, in_batches
from stepdiv.core.trace.signals import compared_columns
from stepdiv.core.trace.trace_batch import TraceBatch
from stepdiv.toolkit.files.table_files import as_part

if TYPE_CHECKING:
    import pandas

HEADLINE_STATS = ("entropy", "self_certainty", "logprob")


def identity(trace: Trace) -> dict[str, Any]:
    return {name: getattr(trace, name) for name in ("group", "sample", "answer", "label")}


def _means(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    """Of every statistic that a trace's tokens and steps share."""
    found: list[dict[str, Any]] = []
    for (names, exact), same in groupby(
        traces, lambda t: ((*t.tokens, None, *t.steps), has_logits(t))
    ):
        alike, cut = list(same), names.index(None)
        shared = [x for x in names[:cut] if x and x in names[cut:] and x != "text" and "/" not in x]
        shared += [x for x in compared_columns(alike[0]) if x in names[:cut]]
        columns: dict[Any, Any] = {name: [None] * len(alike) for name in HEADLINE_STATS if exact}
        batch = TraceBatch(alike)
        for name in shared:
            values, counted = batch.tokens(name), batch.tokens("included")
            counted = counted if exact else counted & ~np.isnan(values)
            sums, counts = (
                np.bincount(batch.owner[counted], x, len(alike)) for x in (values[counted], None)
            )
            means = (sums / counts.clip(1)).astype(np.float32)
            columns[name] = [x if n else None for x, n in zip(means, counts.tolist(), strict=True)]
        found += [{name: x[i] for name, x in columns.items()} for i in range(len(alike))]
    return found


def trace_rows(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    """Each one's facts, its meta, and the means of its statistics."""
    rows = []
    for trace, means in zip(traces, _means(traces), strict=True):
        row = identity(trace) | {"finish_reason": trace.finish_reason, "broken": trace.broken}
        row |= {"tokens": trace.n_tokens, "steps": trace.n_steps}
        row |= {x: means.pop(x) for x in HEADLINE_STATS if x in means} | {"text": trace.text}
        row |= {(f"meta/{key}" if key in row else key): x for key, x in trace.meta.items()}
        rows.append(
            row | {f"tokens/{name}" if name in row else name: x for name, x in means.items()}
        )
    return rows


def _end_to_end(parts: Sequence[Any]) -> Any:
    return [*chain(*parts)] if isinstance(parts[0], list) else np.concatenate(parts)


def parts_of(traces: Iterable[Trace], by: Any) -> Iterator[dict[str, Any]]:
    """The table's columns, for some hundreds of traces at a time."""
    if by not in ("trace", "step", "token"):
        raise ValueError(f'by must be "trace", "step" or "token", got {by!r}')
    places = count()
    for batch in in_batches(traces):
        if by == "trace":
            yield as_part(trace_rows(batch))
            continue
        tables = [(next(places), trace, trace.to_dict(by)) for trace in batch]
        for names, same in groupby(tables, lambda each: tuple(each[2])):
            place, own, columns = zip(*same, strict=True)
            if any(sizes := [len(each[names[0]]) for each in columns]):
                ids = as_part([*map(identity, own)])
                part = {k: [*chain(*map(repeat, x, sizes))] for k, x in ids.items()}
                part |= {name: _end_to_end([each[name] for each in columns]) for name in names}
                yield part | {"trace": np.repeat(place, sizes)}


def to_pandas(
    traces: Iterable[Trace], by: Literal["trace", "step", "token"] = "trace"
) -> "pandas.DataFrame":
    """
    The table that `stepdiv export` writes. This needs pandas, which the `data` extra installs.

    A trace's row has the means of its statistics, and its meta. A step's or a token's row has the
    columns of `Trace.to_dict`, and in "trace" the position of its trace in `traces`.
    """
    pandas = optional("pandas", "data")
    frames = [*map(pandas.DataFrame, parts_of(traces, by))]
    if not any(map(len, frames)):
        return pandas.DataFrame(columns=list(identity(Trace())))
    return pandas.concat(frames, ignore_index=True)
