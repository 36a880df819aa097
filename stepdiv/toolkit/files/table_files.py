"""Writes a table that comes in parts, as CSV or Parquet, without holding it whole."""

import csv
import io
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from stepdiv._extras import optional
from stepdiv.core.trace import replacing

Part = Mapping[str, Any]
"""Columns of equal length, as arrays or lists. A later part may have other columns."""

SUFFIXES = (".csv", ".parquet")
REVIEW_COLUMNS = ("trace_id", "verdict")
_LARGEST_CELL = 32_767  # in Excel, which counts UTF-16's units
# What a spreadsheet would run. East Asian ones take the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f\ufeff]*[=+@＝＋＠－-]")
_NUMBER = re.compile(r"[+-](\d+(,\d{3})*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def as_part(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if isinstance(value, float | np.floating) and math.isnan(value) else value


def _cells(column: Any) -> Iterable[Any]:
    if getattr(column, "dtype", np.dtype(object)).kind not in "biuf":
        return map(_cell, column)
    return np.where(column == column, column.astype(str), "").tolist()


def _shortened(value: Any) -> Any:
    """The end is kept, as the answer is there."""
    text = _cell(value)
    if isinstance(text, str) and len(text.encode("utf-16-le", "replace")) > 2 * _LARGEST_CELL:
        return f"{text[:8000]} [… {len(text) - 16_000:,} characters left out …] {text[-8000:]}"
    return value


def _write_csv(parts: Iterable[Part], file: IO[bytes], folder: Path) -> None:
    """
    The header is known only at the end, so the rows wait in a file of their own.

    A review list is for a spreadsheet: its cells fit one, and a byte order mark says it is UTF-8.
    """
    names: dict[str, None] = {}
    widths, encoding = set(), "utf-8"
    with tempfile.TemporaryFile(
        "w+", encoding="utf-8", errors="replace", newline="", dir=folder
    ) as rows:
        for part in parts:
            names |= dict.fromkeys(part)
            if tuple(names)[:2] == REVIEW_COLUMNS:
                encoding = "utf-8-sig"
                part = {name: [*map(_shortened, column)] for name, column in part.items()}
            blank = [""] * len(next(iter(part.values())))
            csv.writer(rows).writerows(
                zip(*(_cells(part.get(x, blank)) for x in names), strict=True)
            )
            widths.add(len(names))
        rows.seek(0)
        text = io.TextIOWrapper(file, encoding, "replace", newline="")
        csv.writer(text).writerow(map(_cell, names))
        if len(widths) > 1:
            csv.field_size_limit(2**31 - 1)
            csv.writer(text).writerows(
                row + [""] * (len(names) - len(row)) for row in csv.reader(rows)
            )
        else:
            shutil.copyfileobj(rows, text)
        text.detach()


def _as_text(value: Any) -> str | None:
    value = value.tolist() if isinstance(value, np.generic) else value
    text = (
        value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    )
    return text and text.encode(errors="replace").decode()


def _write_parquet(parts: Iterable[Part], file: IO[bytes], folder: Path) -> None:
    """A column whose values are of several types, or are lists or objects, is written as text."""
    arrow, parquet = optional("pyarrow", "data"), optional("pyarrow.parquet", "data")

    def as_array(column: Any) -> Any:
        with suppress(arrow.ArrowException, OverflowError, UnicodeError):
            if not arrow.types.is_nested((found := arrow.array(column, from_pandas=True)).type):
                return found
        return arrow.array(map(_as_text, column), arrow.string())

    def common(name: str, types: set[Any]) -> Any:
        try:
            schemas = [arrow.schema({name: each}) for each in types]
            return arrow.unify_schemas(schemas, promote_options="permissive").field(name)
        except arrow.ArrowException:
            return arrow.field(name, arrow.string())

    types: dict[str, set[Any]] = {}
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        paths: list[Path] = []
        for part in parts:
            table = arrow.table({name: as_array(column) for name, column in part.items()})
            for field in table.schema:
                types.setdefault(field.name, set()).add(field.type)
            paths.append(Path(scratch, str(len(paths))))
            parquet.write_table(table, paths[-1], compression="none", use_dictionary=False)
        schema = arrow.schema([common(*pair) for pair in types.items()])
        with parquet.ParquetWriter(file, schema) as writer:
            for table in map(parquet.read_table, paths):
                known = dict(zip(table.column_names, table.columns, strict=True))
                columns = [known.get(name, arrow.nulls(len(table))) for name in types]
                writer.write_table(arrow.table(columns, names=[*types]).cast(schema))


def write_table(parts: Iterable[Part], path: Path) -> int:
    """The file is whole or absent. This gives the number of rows."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the output must be a .csv or .parquet file, got {path}")
    sizes: list[int] = []

    def counted() -> Iterable[Part]:
        for part in filter(None, parts):
            sizes.append(len(next(iter(part.values()))))
            yield part
        if not sizes:
            yield {name: [] for name in ("group", "sample", "answer", "label")}

    with replacing(path) as file:
        (_write_csv if path.suffix.lower() == ".csv" else _write_parquet)(
            counted(), file, path.parent
        )
    return sum(sizes)
