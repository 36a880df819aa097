"""Reads delimited text, JSON and JSON Lines."""

import csv
import io
import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from stepdiv.toolkit.data.rows import LARGEST_ROW, TOO_DEEP, TOO_LONG, Row, check_size, column_key
from stepdiv.toolkit.data.tables import LONGEST_TITLE, Record, find_header, under_header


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


def _records(path: Path, lines: Iterator[str], delimiter: str) -> Iterator[Record]:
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
            yield Record(number, [], f"a quote in it is not closed or not doubled ({error})")
            again.extendleft(reversed(taken[1:]))
            number += 1
        else:
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield Record(number, cells)
            number += len(taken)
        taken.clear()


def read_delimited(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    lines, headers = _lines(path), []
    for delimiter in ",;\t|":
        lines, ahead = tee(lines)
        opening = islice(_records(path, ahead, delimiter), LONGEST_TITLE + 1)
        if header := find_header(opening, wanted):
            headers.append((*header, delimiter))
    _, first, delimiter = max(headers, key=lambda h: (h[0], -h[1]), default=(0, 0, ","))
    advice = f"put quotes around text that holds {delimiter!r}"
    return under_header(path, _records(path, lines, delimiter), first, "line", advice)


def _row(place: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    return Row(place, {}, f"it is a {type(value).__name__}, and must be an object of named values")


def numbered(values: Iterable[Any]) -> Iterator[Row]:
    return (_row(f"row {number}", value) for number, value in enumerate(values, 1))


def _parsed(place: str, line: str) -> Row:
    if len(line) > LARGEST_ROW:
        return Row(place, {}, TOO_LONG)
    try:
        return _row(place, json.loads(line))
    except json.JSONDecodeError as error:
        return Row(place, {}, f"it is not JSON: {error.msg} at column {error.colno}")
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


def _rows_in(document: Any, wanted: Collection[str]) -> Iterator[Row]:
    if isinstance(document, dict) and not any(column_key(name) in wanted for name in document):
        lists = {name: value for name, value in document.items() if isinstance(value, list)}
        if len(lists) == 1 or "data" in lists:
            document = lists.get("data", next(iter(lists.values())))
    return numbered(document) if isinstance(document, list) else iter([_row("line 1", document)])


def _through_text(lines: Iterator[str]) -> list[str]:
    """The next line that is not blank, after those that are."""
    taken = []
    for line in lines:
        taken.append(line)
        if line.strip():
            break
    return taken


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """Either suffix is given to both a document and JSON Lines."""
    is_document = path.suffix.lower() == ".json"
    rest = _lines(path)
    first, second = _through_text(rest), _through_text(rest)
    lines, start = chain(first, second, rest), "".join(first[-1:])
    long_row = len(start) > LARGEST_ROW and not (is_document or start.lstrip().startswith("["))
    if long_row or ("".join(second).strip() and not _parsed("", start).fault):
        return _json_lines(lines)
    held = list(lines)
    try:
        return _rows_in(json.loads("".join(held).strip() or "[]"), wanted)
    except (ValueError, RecursionError) as error:
        if is_document and getattr(error, "msg", "") != "Extra data":
            why = TOO_DEEP if isinstance(error, RecursionError) else error
            raise ValueError(f"{path} is not JSON that can be read: {why}") from None
        return _json_lines(iter(held))
