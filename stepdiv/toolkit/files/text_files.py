"""Reads CSV, JSON and JSON Lines."""

import csv
import gzip
import io
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, tee
from pathlib import Path
from typing import Any

from stepdiv.toolkit.files.limits import LARGEST_ROW, TOO_DEEP, TOO_LONG, check_size
from stepdiv.toolkit.files.table_rows import (
    GridRow,
    Row,
    as_row,
    column_key,
    find_header,
    numbered,
    under_header,
)

_DELIMITERS = ",;\t|"


def _lines(path: Path) -> Iterator[str]:
    """A line that is longer than a row may be comes in pieces."""
    number, size = 1, 0
    with path.open("rb") as data, io.TextIOWrapper(data, json.detect_encoding(data.peek())) as text:
        try:
            while line := text.readline(LARGEST_ROW + 1):
                check_size(path, size := size + len(line))  # a pipe has no size beforehand
                number += line.endswith("\n")
                yield line
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start)
            raise ValueError(
                f"{path}, line {number}: the text is not UTF-8, so its accents would be a guess; "
                'save it as UTF-8 (in a spreadsheet, "CSV UTF-8")'
            ) from None


def _grid(path: Path, lines: Iterator[str], delimiter: str) -> Iterator[GridRow]:
    """Each row with the line that it starts on. After a fault, reading goes on at the next line."""
    again: deque[str] = deque()
    taken: list[str] = []
    number = 1

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, ""):
            if (size := size + len(line)) > LARGEST_ROW:
                raise ValueError(f"{path}, line {number}: {TOO_LONG}, or a quote is never closed")
            taken.append(line)
            yield line

    while True:
        try:
            # Not being strict, the reader would let an open quote swallow the rows after it.
            reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
            cells = next(reader, None)
        except csv.Error as error:
            yield GridRow(number, [], f"a quote in it is not closed or not doubled ({error})")
            again.extendleft(reversed(taken[1:]))
            number += 1
        else:
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield GridRow(number, cells)
            number += len(taken)
        taken.clear()


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The delimiter is the one that gives the widest header, or else the first line's commonest."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    lines, opening, *copies = tee(_lines(path), 2 + len(_DELIMITERS))
    headers = [
        (*header, delimiter)
        for delimiter, copy in zip(_DELIMITERS, copies, strict=True)
        if (header := find_header(_grid(path, copy, delimiter), wanted))
    ]
    commonest = max(_DELIMITERS, key=next(opening, "").count)
    _, first, delimiter = max(headers, key=lambda h: (h[0], -h[1]), default=(0, 0, commonest))
    advice = f"put quotes around text that holds {delimiter!r}"
    return under_header(path, _grid(path, lines, delimiter), first, "line", advice)


def _parsed(place: str, line: str) -> Row:
    if len(line) > LARGEST_ROW:
        return Row(place, {}, TOO_LONG)
    try:
        return as_row(place, json.loads(line))
    except json.JSONDecodeError as error:
        return Row(
            place, {}, f"it is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        )
    except RecursionError:
        return Row(place, {}, TOO_DEEP)
    except ValueError:
        return Row(place, {}, "a number in it has too many digits")


def _json_lines(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _parsed(f"line {number}", line)
        while line and not line.endswith("\n"):
            line = next(lines, "")


def read_log(path: Path) -> Iterator[Row]:
    """JSON Lines of any size, in which a line that is not UTF-8 costs only itself."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as data:
        encoding = json.detect_encoding(data.peek(4))
        text = io.TextIOWrapper(data, encoding, "surrogateescape")
        for number, line in enumerate(text, 1):
            if not line.isascii() and re.search("[\udc80-\udcff]", line):
                yield Row(f"line {number}", {}, "it is not UTF-8")
            elif line.strip():
                yield _parsed(f"line {number}", line)


def _rows_in(document: Any, wanted: Collection[str]) -> Iterator[Row]:
    if isinstance(document, dict) and not any(column_key(name) in wanted for name in document):
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        if len(lists) == 1 or "data" in lists:
            document = lists.get("data", next(iter(lists.values())))
    return numbered(document) if isinstance(document, list) else iter([as_row("line 1", document)])


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """Either suffix is given to both a document and JSON Lines."""
    is_document = path.suffix.lower() == ".json"
    rest, opening, filled = _lines(path), list[str](), list[str]()
    while len(filled) < 2 and (line := next(rest, "")):  # `tee` would hold dozens of long lines
        opening.append(line)
        filled += [line] * bool(line.strip())
    lines, (first, second, *_) = chain(opening, rest), (*filled, "", "")
    long_row = len(first) > LARGEST_ROW and not (is_document or first.lstrip().startswith("["))
    if long_row or (second and not _parsed("", first).fault):
        return _json_lines(lines)
    text = "".join(held := list(lines)).strip() or "[]"
    try:
        document, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        if is_document:
            why = TOO_DEEP if isinstance(error, RecursionError) else error
            raise ValueError(f"{path} is not JSON that can be read: {why}") from None
        return _json_lines(iter(held))
    return _rows_in(document, wanted) if end == len(text) else _json_lines(iter(held))
