"""Reads CSV, JSON and JSON Lines."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, tee
from pathlib import Path
from typing import Any, TextIO

from stepdiv.hosts import event_data
from stepdiv.toolkit.files.limits import (
    LARGEST_REPLY,
    LARGEST_ROW,
    TOO_DEEP,
    check_size,
    is_too_deep,
    too_long,
)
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
_CUT_SHORT = (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError)


@contextmanager
def _opened(path: Path, errors: str) -> Iterator[TextIO]:
    """As UTF-8 or UTF-16, with any line ends."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as data:
        yield io.TextIOWrapper(data, json.detect_encoding(data.peek(4)), errors)


def _lines(path: Path, longest: int, errors: str = "strict") -> Iterator[str]:
    """A line that is over `longest` comes in pieces."""
    number, size = 1, 0
    with _opened(path, errors) as text:
        try:
            while line := text.readline(longest + 1):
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
                raise ValueError(f"{path}, line {number}: {too_long()}, or a quote is never closed")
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


def read_csv(path: Path, wanted: Collection[str], errors: str = "strict") -> Iterator[Row]:
    """The delimiter is the one that gives the widest header, or else the first line's commonest."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    lines, opening, *copies = tee(_lines(path, LARGEST_ROW, errors), 2 + len(_DELIMITERS))
    headers = [
        (*header, delimiter)
        for delimiter, copy in zip(_DELIMITERS, copies, strict=True)
        if (header := find_header(_grid(path, copy, delimiter), wanted))
    ]
    commonest = max(_DELIMITERS, key=next(opening, "").count)
    _, first, delimiter = max(headers, key=lambda h: (h[0], -h[1]), default=(0, 0, commonest))
    advice = f"put quotes around text that holds {delimiter!r}"
    return under_header(path, _grid(path, lines, delimiter), first, "line", advice)


def _parsed(place: str, line: str, longest: int) -> Row:
    if len(line) > longest:
        return Row(place, {}, too_long(longest))
    if not line.isascii() and re.search("[\udc80-\udcff]", line):
        return Row(place, {}, "it is not UTF-8")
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


def _within_limits(row: Row) -> Row:
    return Row(row.place, {}, TOO_DEEP) if is_too_deep(row.values) else row


def _json_lines(lines: Iterator[str], longest: int) -> Iterator[Row]:
    number = 0
    try:
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                yield _parsed(f"line {number}", line, longest)
            while line and not line.endswith("\n"):
                line = next(lines, "")
    except _CUT_SHORT as error:
        fault = f"the file is cut short or damaged here, and no more of it can be read ({error})"
        yield Row(f"line {number + 1}", {}, fault)


def read_log(path: Path) -> Iterator[Row]:
    """JSON Lines of any size, or server-sent events. A bad line costs only itself."""

    def lines() -> Iterator[str]:
        with _opened(path, "surrogateescape") as text:
            while line := text.readline(LARGEST_REPLY + 1):
                is_event = line.startswith(("data:", "event:", "id:", ":"))
                yield f"{event_data(line)}\n" if is_event else line

    return map(_within_limits, _json_lines(lines(), LARGEST_REPLY))


def _rows_in(document: Any, wanted: Collection[str]) -> Iterator[Row]:
    if isinstance(document, dict) and not any(column_key(name) in wanted for name in document):
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        if len(lists) == 1 or "data" in lists:
            document = lists.get("data", next(iter(lists.values())))
    return numbered(document) if isinstance(document, list) else iter([as_row("line 1", document)])


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """A log's replies, from a file that may be one document."""
    return map(_within_limits, read_objects(path, wanted, LARGEST_REPLY))


def read_objects(path: Path, wanted: Collection[str], longest: int = LARGEST_ROW) -> Iterator[Row]:
    """Either suffix is given to both a document and JSON Lines."""
    is_document = path.suffix.lower() == ".json"
    rest, opening, filled = _lines(path, longest), list[str](), list[str]()
    while len(filled) < 2 and (line := next(rest, "")):  # `tee` would hold dozens of long lines
        opening.append(line)
        if not line.isspace():
            filled.append(line)
    lines, (first, second, *_) = chain(opening, rest), (*filled, "", "")
    long_row = len(first) > longest and not (is_document or first.lstrip().startswith("["))
    if long_row or (second and not _parsed("", first, longest).fault):
        return _json_lines(lines, longest)
    text = "".join(held := list(lines)).strip() or "[]"
    try:
        document, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        if is_document:
            why = TOO_DEEP if isinstance(error, RecursionError) else error
            raise ValueError(f"{path} is not JSON that can be read: {why}") from None
        return _json_lines(iter(held), longest)
    return _rows_in(document, wanted) if end == len(text) else _json_lines(iter(held), longest)


def read_text(path: Path) -> str:
    return "".join(_lines(path, LARGEST_ROW))
