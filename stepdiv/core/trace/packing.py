"""
Traces as a few flat arrays and a JSON index. docs/formats.md describes the result.

Columns of one name, dtype and row shape are laid end to end, so a file holds a few dozen arrays
however many traces it has.
"""

import functools
import json
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.trace.trace import TABLES, Trace

Arrays = dict[str, NDArray[Any]]

_PLAIN_FIELDS = (
    *("text", "prompt", "finish_reason", "sfc_missing"),
    *("group", "sample", "answer", "answer_start", "label", "settings", "meta"),
)
_PLAIN_TYPES = {str, int, float, bool, type(None)}
_IDS = ("token_ids", "prompt_ids")


def as_json(value: Any, where: str) -> Any:
    """`value` in builtin types. What JSON would refuse or change is an error that says where."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [as_json(item, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"{where} has the key {key!r}; only string keys can be saved")
        return {
            key: x if type(x) in _PLAIN_TYPES else as_json(x, f"{where}[{key!r}]")
            for key, x in value.items()
        }
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot be saved; "
        "use strings, numbers, booleans, None, lists and dicts"
    )


def _columns(trace: Trace) -> Iterator[tuple[str, str, Any]]:
    for name in _IDS:
        yield "", name, np.asarray(getattr(trace, name), np.int64)
    for table in TABLES:
        for name, values in getattr(trace, table).items():
            yield table, name, values


def _array_name(table: str, name: str, dtype: str, row_shape: Sequence[int]) -> str:
    return f"{table}.{name}:{dtype}{list(row_shape)}".lstrip(".")


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which numpy works out anew, in Python, each time


def pack(traces: Sequence[Trace]) -> Arrays:
    pieces: dict[tuple[Any, ...], list[NDArray[Any]]] = defaultdict(list)
    layouts: dict[tuple[Any, ...], int] = {}
    entries = []
    for i, trace in enumerate(traces):
        layout: list[tuple[str, str, str, tuple[int, ...]]] = []
        contents: list[Any] = []
        for table, name, values in _columns(trace):
            if isinstance(values, list) and all(map(isinstance, values, repeat(str))):
                layout.append((table, name, "str", ()))
                contents.append(values)
                continue
            array = np.asarray(values)
            if array.ndim == 0 or array.dtype.kind not in "biuf" or not isinstance(name, str):
                raise TypeError(
                    f"traces[{i}].{table}[{name!r}] cannot be saved: a column must have a string "
                    "for its name, and be an array of numbers or a list of strings"
                )
            layout.append((table, name, dtype_name(array.dtype), array.shape[1:]))
            pieces[layout[-1]].append(array.ravel())
            contents.append(len(array))
        entry = {key: getattr(trace, key) for key in _PLAIN_FIELDS}
        for key, value in entry.items():
            if type(value) not in _PLAIN_TYPES:
                entry[key] = as_json(value, f"traces[{i}].{key}")
        entry["layout"] = layouts.setdefault(tuple(layout), len(layouts))
        entries.append(entry | {"columns": contents})
    index = json.dumps({"layouts": list(layouts), "traces": entries}, separators=(",", ":"))
    arrays = {_array_name(*column): np.concatenate(parts) for column, parts in pieces.items()}
    return arrays | {"index": np.frombuffer(index.encode(), np.uint8)}


@functools.lru_cache(1024)  # a run's shards nearly always have the same columns
def _located(table: str, name: str, dtype: str, *row_shape: int) -> tuple[Any, ...]:
    """A column of a layout, with its array's name and the entries in each of its rows."""
    if not (table in TABLES or (table == "" and name in _IDS)):
        raise ValueError(f"it has the unknown column {table}.{name}")
    width = math.prod(map(operator.index, row_shape))
    return table, name, dtype, row_shape, _array_name(table, name, dtype, row_shape), width


def unpack(arrays: Arrays) -> list[Trace]:
    """Columns are views, so no size that the index declares is ever allocated."""
    index = json.loads(arrays["index"].tobytes())
    layouts = [[_located(*names, *shape) for *names, shape in each] for each in index["layouts"]]
    used: dict[str, int] = defaultdict(int)
    traces = []
    for entry in index["traces"]:
        trace = Trace(**{key: entry[key] for key in _PLAIN_FIELDS if key in entry})
        tables = {"": vars(trace)} | {table: getattr(trace, table) for table in TABLES}
        for column, values in zip(layouts[entry["layout"]], entry["columns"], strict=True):
            table, name, dtype, row_shape, array, width = column
            if dtype != "str":
                start = used[array]
                used[array] = stop = start + values * width
                flat = arrays[array][start:stop]
                if values < 0 or len(flat) != stop - start:
                    raise ValueError(f"{array} has no {values} more rows")
                values = flat.reshape(values, *row_shape) if row_shape else flat
            tables[table][name] = values
        traces.append(trace)
    if any(used[name] != array.size for name, array in arrays.items() if name != "index"):
        raise ValueError("its index does not account for its arrays")
    return traces
